//! What is kept of a system call while its vCPU is stopped.

use exoscope_memory::VirtAddr;

use super::constants::Set;
use super::copy::{self, Copied, MAX_TEXT, Read, Stop};
use super::table::{CALLS, Kind, Parameter, Way};
use super::{Argument, Entry, Selection, Value, decode};

/// The size of `sockaddr_storage`.
const MAX_SOCKET_ADDRESS: usize = 128;
/// The size of a task's name, without its NUL.
const MAX_TASK_NAME: usize = 15;
const KEPT_BYTES: usize = 4096;
const MAX_ERRNO: i64 = 4095;

const PR_SET_NAME: u32 = 15;
/// `FSCONFIG_SET_STRING`, `FSCONFIG_SET_PATH` and `FSCONFIG_SET_PATH_EMPTY`.
const FSCONFIG_TEXTS: [u32; 3] = [1, 3, 4];

/// One system call. It is reused from call to call, and allocates only to grow its buffers.
#[derive(Clone, Debug, Default)]
pub struct Capture {
    /// The way that was trapped, and the one that it leads to. They differ for a sub-call.
    ways: Option<(&'static Way, &'static Way)>,
    is_32_bit: bool,
    words: [u64; 6],
    /// Where the words lie in memory and why they have not been read, until they are.
    block: Option<(u64, Stop)>,
    copies: [Copied; 6],
    stops: [Option<Stop>; 6],
}

impl Capture {
    /// Starts a call from its argument registers, in the order of its ABI.
    pub fn begin(&mut self, entry: &Entry, is_32_bit: bool, registers: [u64; 6]) {
        let outer = entry.way;
        self.is_32_bit = is_32_bit || outer.is_i386;
        self.words =
            if self.is_32_bit { registers.map(|word| word & 0xffff_ffff) } else { registers };
        let sub_call = |wanted| outer.sub_calls().find(|&(number, _)| u64::from(number) == wanted);
        let inner = match outer.name {
            "socketcall" => sub_call(self.words[0]),
            // The upper half is a version.
            "ipc" => sub_call(self.words[0] & 0xffff),
            _ => None,
        };
        let way = inner.map_or(outer, |(_, way)| way);
        self.ways = Some((outer, way));
        self.block =
            way.has_block.then(|| (self.words[usize::from(inner.is_some())], Stop::Absent));
        self.copies.iter_mut().for_each(Copied::clear);
        self.stops = [Some(Stop::Absent); 6];
    }

    /// Copies the strings, lists and structures that are still missing, and returns whether
    /// nothing is. It may be called again later in the call.
    ///
    /// Each range that `read` is asked for lies within one page. A null pointer and a kernel
    /// address are never read, and do not count as missing.
    pub fn fetch(&mut self, read: &mut dyn FnMut(VirtAddr, &mut [u8]) -> bool) -> bool {
        if let Some((at, _)) = self.block {
            let block = &mut [0; 24][..4 * self.parameters().len()];
            let result = if at == 0 { Err(Stop::Invalid) } else { copy::exactly(read, at, block) };
            self.block = result.err().map(|stop| (at, stop));
            if let Err(stop) = result {
                return stop != Stop::Absent;
            }
            self.words
                .iter_mut()
                .zip(block.chunks(4))
                .for_each(|(to, from)| *to = copy::number(from));
        }
        let mut is_whole = true;
        for parameter in self.parameters() {
            if self.stops[parameter.place] == Some(Stop::Absent) {
                let stop = self.copy(parameter, read).err();
                self.stops[parameter.place] = stop;
                is_whole &= stop != Some(Stop::Absent);
            }
        }
        is_whole
    }

    /// Whether it is selected. A `socketcall` or an `ipc` is trapped for any of its sub-calls.
    pub fn is_wanted(&self, selection: &Selection) -> bool {
        self.ways.is_some_and(|(outer, way)| selection.has(way) || selection.has(outer))
    }

    /// Whether it can come back to its caller.
    pub fn returns(&self) -> bool {
        !matches!(self.name(), "exit" | "exit_group")
    }

    /// Whether it replaces the memory of its caller when it succeeds.
    pub fn is_exec(&self) -> bool {
        matches!(self.name(), "execve" | "execveat")
    }

    /// Gives back the buffers that grew past 4 KiB. What they held becomes unreadable.
    pub fn trim(&mut self) {
        for (copied, stop) in self.copies.iter_mut().zip(&mut self.stops) {
            if copied.bytes.capacity() > KEPT_BYTES {
                (*copied, *stop) = (Copied::default(), Some(Stop::Absent));
            }
        }
    }

    /// How much of the heap it holds.
    pub fn bytes(&self) -> usize {
        self.copies.iter().map(|copied| copied.bytes.capacity()).sum()
    }

    /// The x86-64 name where the job is the same, or else the i386 name.
    pub fn name(&self) -> &'static str {
        self.ways.map_or("", |(_, way)| CALLS[way.call].name)
    }

    /// Decodes the arguments. If they lie in a block that could not be read, there is only `args`.
    pub fn arguments(&self) -> Vec<Argument> {
        if let Some((at, _)) = self.block {
            let value = if at == 0 { Value::Address(0) } else { Value::Unreadable(at) };
            return vec![Argument { name: "args".into(), value, is_cut: false }];
        }
        let argument = |parameter: &Parameter| {
            let (place, kind) = (parameter.place, self.kind(parameter));
            let (value, is_cut) = match decode::plain(kind, &self.words[place..], self.is_32_bit) {
                Some(value) => (value, false),
                None => self.pointee(kind, place),
            };
            Argument { name: parameter.name.into(), value, is_cut }
        };
        self.parameters().iter().map(argument).collect()
    }

    /// The result as the caller sees it, and the name of the error if it is one. The kernel's own
    /// codes for restarting a call have names too.
    pub fn result(&self, rax: u64) -> (i64, Option<&'static str>) {
        let signed = if self.is_32_bit { (rax as i32).into() } else { rax as i64 };
        if (-MAX_ERRNO..0).contains(&signed) {
            return (signed, Set::named("errno").name_of(signed.unsigned_abs()));
        }
        // An address in the upper 2 GiB is not negative.
        (if self.is_32_bit { (rax as u32).into() } else { signed }, None)
    }

    fn parameters(&self) -> &'static [Parameter] {
        self.ways.map_or(&[], |(_, way)| &way.parameters)
    }

    /// The kind that an argument has in this call.
    fn kind(&self, parameter: &Parameter) -> Kind {
        match parameter.kind {
            Kind::PrctlArgument if self.words[0] as u32 != PR_SET_NAME => Kind::Pointer,
            Kind::FsconfigValue if !FSCONFIG_TEXTS.contains(&(self.words[1] as u32)) => {
                Kind::Pointer
            }
            kind => kind,
        }
    }

    fn pointer_size(&self) -> usize {
        if self.is_32_bit { 4 } else { 8 }
    }

    fn copy(&mut self, parameter: &Parameter, read: &mut Read<'_>) -> Result<(), Stop> {
        let (kind, width) = (self.kind(parameter), self.pointer_size());
        let (at, copied) = (self.words[parameter.place], &mut self.copies[parameter.place]);
        let length = |word: u64| (word as i32).max(0) as usize;
        let next = || length(self.words[parameter.place + 1]);
        match kind {
            _ if at == 0 => Ok(()),
            Kind::Text | Kind::FsconfigValue => copied.text(read, at, MAX_TEXT),
            // The kernel takes no more either, so nothing is cut.
            Kind::PrctlArgument => match copied.text(read, at, MAX_TASK_NAME) {
                Err(Stop::TooLong) => Ok(()),
                result => result,
            },
            Kind::Counted => {
                copied.block(read, at, 0, next().min(MAX_TEXT))?;
                if next() > MAX_TEXT { Err(Stop::TooLong) } else { Ok(()) }
            }
            Kind::List => copied.list(read, at, width),
            Kind::SocketAddress => copied.block(read, at, 0, next().min(MAX_SOCKET_ADDRESS)),
            Kind::MessageHeader => {
                copied.block(read, at, 0, width + 4)?;
                let name = copy::number(&copied.bytes[..width]);
                let size = length(copy::number(&copied.bytes[width..width + 4]));
                let size = if name == 0 { 0 } else { size.min(MAX_SOCKET_ADDRESS) };
                copied.block(read, name, width + 4, size)
            }
            Kind::OpenHow => copied.block(read, at, 0, decode::OPEN_HOW_BYTES),
            Kind::CloneArguments => copied.block(read, at, 0, decode::CLONE_ARGUMENTS_BYTES),
            _ => Ok(()),
        }
    }

    /// What a pointer leads to, and whether that is cut.
    fn pointee(&self, kind: Kind, place: usize) -> (Value, bool) {
        let (at, bytes) = (self.words[place], &self.copies[place].bytes[..]);
        let (is_whole, width) = (self.stops[place].is_none(), self.pointer_size());
        let value = match kind {
            _ if at == 0 => Value::Address(0),
            _ if !is_whole && bytes.is_empty() => Value::Unreadable(at),
            Kind::Text | Kind::Counted | Kind::PrctlArgument | Kind::FsconfigValue => {
                return (Value::Text(bytes.into()), !is_whole);
            }
            Kind::List => return (decode::list(bytes), !is_whole),
            Kind::MessageHeader if bytes.len() >= width + 4 => {
                let name = copy::number(&bytes[..width]);
                let address = || decode::socket_address(name, &bytes[width + 4..]);
                if is_whole { address() } else { Value::Unreadable(name) }
            }
            _ if !is_whole => Value::Unreadable(at),
            Kind::SocketAddress => decode::socket_address(at, bytes),
            Kind::OpenHow => decode::open_how(bytes),
            Kind::CloneArguments => decode::clone_arguments(bytes),
            _ => Value::Address(at),
        };
        (value, false)
    }
}
