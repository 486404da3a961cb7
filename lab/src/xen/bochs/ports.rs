//! The host's end of dom0's ports on Bochs. `guest/ports.c` is the other, and describes the packets.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;

/// A whole packet must fit the serial chip's 16 bytes, since dom0 may not be running as it comes.
const MOST_BYTES: usize = 14;

/// A port's number, and bytes for it.
type Packet = (u8, Vec<u8>);
/// Where each port's output goes.
type Readers = Mutex<HashMap<u8, Sender<Vec<u8>>>>;

/// The ports of one machine. Their threads end when it does.
pub(super) struct Ports {
    to_dom0: Sender<Packet>,
    readers: Arc<Readers>,
}

impl Ports {
    /// Serves them over the input of the serial line and the output of the debug port.
    pub(super) fn new(serial_line: File, debug_port: impl Read + Send + 'static) -> Self {
        let (to_dom0, packets) = mpsc::channel();
        let (ask, requests) = mpsc::channel();
        let readers = Arc::<Readers>::default();
        let shared = Arc::clone(&readers);
        thread::spawn(move || send(serial_line, &packets, &requests));
        thread::spawn(move || {
            let _ = receive(BufReader::new(debug_port), &shared, &ask);
            lock(&shared).clear();
        });
        Self { to_dom0, readers }
    }

    /// A stream to this port, in place of any earlier one.
    pub(super) fn connect(&self, port: usize) -> Result<UnixStream> {
        let port = u8::try_from(port)?;
        let (stream, mut output) = UnixStream::pair()?;
        let (mut input, to_dom0) = (output.try_clone()?, self.to_dom0.clone());
        // The queue keeps a stream that nobody reads from holding up the others.
        let (reader, queue) = mpsc::channel::<Vec<u8>>();
        lock(&self.readers).insert(port, reader);
        to_dom0.send((port, Vec::new()))?;
        thread::spawn(move || {
            let _ = queue.iter().try_for_each(|bytes| output.write_all(&bytes));
            output.shutdown(Shutdown::Both)
        });
        thread::spawn(move || {
            let mut bytes = [0; MOST_BYTES];
            while let Ok(length @ 1..) = input.read(&mut bytes) {
                let _ = to_dom0.send((port, bytes[..length].into()));
            }
        });
        Ok(stream)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn send(mut line: File, packets: &Receiver<Packet>, requests: &Receiver<()>) -> io::Result<()> {
    for ((), (port, bytes)) in requests.iter().zip(packets) {
        line.write_all(&[&[port, bytes.len() as u8], &bytes[..]].concat())?;
    }
    Ok(())
}

fn receive(mut stream: impl BufRead, readers: &Readers, ask: &Sender<()>) -> io::Result<()> {
    (&mut stream).split(b'\n').map_while(Result::ok).find(|line| line == b"@@ports");
    loop {
        let mut header = [0; 2];
        stream.read_exact(&mut header)?;
        let [port, length] = header;
        let mut bytes = vec![0; length.into()];
        stream.read_exact(&mut bytes)?;
        if bytes.is_empty() {
            let _ = ask.send(());
        } else if let Some(reader) = lock(readers).get(&port) {
            let _ = reader.send(bytes);
        }
    }
}
