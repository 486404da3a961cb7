//! Messages, descriptors and pages between two processes of one build, which need not trust each other.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use memmap2::MmapMut;
use rustix::cmsg_space;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the longest allow-list, and what goes with it.
const MAX_MESSAGE: usize = 17 << 20;
/// Linux passes up to 253 at once.
pub(crate) const MAX_DESCRIPTORS: usize = 250;

/// One end of a connection.
pub struct Wire(pub UnixStream);

impl Wire {
    /// Sends one message.
    pub fn send(&self, message: &impl Serialize, with: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let len = within_limit(bytes.len() - 4)? as u32;
        bytes[..4].copy_from_slice(&len.to_le_bytes());
        let mut room = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut room);
        if !with.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(with));
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let send =
                || sendmsg(&self.0, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL);
            rest = &rest[retry_on_intr(send)?..];
            control.clear();
        }
        Ok(())
    }

    /// Waits for one message. The kernel closes any descriptors that come with it.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.finish([0; 4], 0)
    }

    /// The same, from a peer that may hand over descriptors.
    pub fn receive_with<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut room = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let (mut control, mut len) = (RecvAncillaryBuffer::new(&mut room), [0; 4]);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let got = retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut len)], &mut control, flags)
        })?;
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = part {
                descriptors.extend(rights);
            }
        }
        Ok((self.finish(len, got.bytes)?, descriptors))
    }

    fn finish<T: DeserializeOwned>(&self, mut len: [u8; 4], got: usize) -> io::Result<T> {
        (&self.0).read_exact(&mut len[got..])?;
        let mut bytes = vec![0; within_limit(u32::from_le_bytes(len) as usize)?];
        (&self.0).read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn within_limit(len: usize) -> io::Result<usize> {
    let too_long = || io::Error::new(ErrorKind::InvalidData, format!("a message of {len} bytes"));
    Some(len).filter(|&len| len <= MAX_MESSAGE).ok_or_else(too_long)
}

/// Memory that both processes can write, and neither can take away.
pub struct SharedPages;

impl SharedPages {
    /// Zeros.
    pub fn create(len: usize) -> io::Result<File> {
        let file =
            File::from(memfd_create("exoscope", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps what [`Self::create`] gave. Its bytes may change at any time, so decide nothing by them twice.
    #[allow(unsafe_code)]
    pub fn map(file: &File) -> io::Result<MmapMut> {
        // SAFETY: the seals keep every page there, and any bytes are valid.
        unsafe { MmapMut::map_mut(file) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_message_arrives_whole_and_noise_after_it_is_survived(message: (String, Vec<u64>), noise: Vec<u8>) {
            let (near, far) = UnixStream::pair().unwrap();
            let (mut near, far) = (Wire(near), Wire(far));
            near.send(&message, &[near.as_fd(), far.as_fd()][1..]).unwrap();
            near.0.write_all(&noise).unwrap();
            drop(near);
            let (got, descriptors) = far.receive_with::<(String, Vec<u64>)>().unwrap();
            prop_assert_eq!((got, descriptors.len()), (message, 1));
            let _ = far.receive::<(String, Vec<u64>)>();
        }
    }
}
