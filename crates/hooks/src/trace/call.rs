//! One call: as it is copied while a vCPU waits, and as it is decoded afterwards.

use std::time::SystemTime;

use exoscope_linux::{Caller, GuestText};
use exoscope_memory::{PageTables, View, VirtAddr};
use exoscope_types::{Prototype, Scalar};

use crate::calls::Capture;
use crate::code::read_some;
use crate::{Argument, Value};

/// A function's text is cut here.
const MAX_TEXT: usize = 256;

/// A system call, or a hit of a function or an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// When it began, by the host's clock.
    pub time: SystemTime,
    /// The thread that made it, unless that could not be read.
    pub caller: Option<Caller>,
    /// The hypervisor's number for the vCPU on which it began.
    pub vcpu: u32,
    /// The name of the system call or the function, or the address.
    pub name: String,
    /// Whether it is a system call of the 32-bit kind.
    pub is_32_bit: bool,
    /// Its arguments. Where their types are not known, they are six registers.
    pub arguments: Vec<Argument>,
    /// Its result, if that was asked for, and it has returned one.
    pub result: Option<Value>,
    /// The name of that result, such as `ENOENT`, if it is a system call's error.
    pub error: Option<&'static str>,
}

/// A traced site that is no system call.
pub(super) struct Function {
    pub name: String,
    pub prototype: Prototype,
}

/// It is used again and again, so that a hit allocates nothing.
pub(super) struct Slot {
    pub time: SystemTime,
    pub caller: Option<Caller>,
    pub vcpu: u32,
    /// Its place among the functions, unless it is a system call.
    pub function: Option<usize>,
    pub is_32_bit: bool,
    pub capture: Capture,
    pub registers: [u64; 6],
    /// The text behind each register, with its NUL if that was reached.
    texts: [Vec<u8>; 6],
    pub result: Option<u64>,
}

impl Function {
    pub fn new(name: String, prototype: Option<Prototype>) -> Self {
        let registers = || {
            ["rdi", "rsi", "rdx", "rcx", "r8", "r9"].map(|name| (name.into(), Scalar::Word)).into()
        };
        Self {
            name,
            prototype: prototype.unwrap_or_else(|| Prototype {
                parameters: registers(),
                result: Some(Scalar::Word),
            }),
        }
    }
}

impl Slot {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            time: SystemTime::UNIX_EPOCH,
            caller: None,
            vcpu: 0,
            function: None,
            is_32_bit: false,
            capture: Capture::default(),
            registers: [0; 6],
            texts: Default::default(),
            result: None,
        })
    }

    /// Copies what a system call's arguments point to, and says whether that is all of it.
    pub fn fetch(&mut self, view: &View<'_>, tables: PageTables) -> bool {
        self.capture.fetch(&mut |at, into| read_some(view, tables, at, into) == into.len())
    }

    pub fn fetch_texts(&mut self, function: &Function, view: &View<'_>, tables: PageTables) {
        let parameters =
            function.prototype.parameters.iter().zip(self.registers).zip(&mut self.texts);
        for (((_, scalar), register), text) in parameters {
            if *scalar == Scalar::Text {
                text.resize(MAX_TEXT, 0);
                let len = read_some(view, tables, VirtAddr(register), text);
                text.truncate(
                    text[..len].iter().position(|&byte| byte == 0).map_or(len, |end| end + 1),
                );
            }
        }
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.capture.bytes()
            + self.texts.iter().map(Vec::capacity).sum::<usize>()
    }

    pub fn decode(&self, functions: &[Function]) -> Call {
        let Self { time, caller, vcpu, is_32_bit, .. } = *self;
        let (name, arguments, result, error) = match self.function.map(|index| &functions[index]) {
            Some(Function { name, prototype }) => {
                let parameters = prototype.parameters.iter().zip(self.registers).zip(&self.texts);
                let arguments = parameters.map(|(((name, scalar), register), text)| {
                    argument(name, *scalar, register, text)
                });
                (
                    name.clone(),
                    arguments.collect(),
                    prototype.result.zip(self.result).map(|(scalar, rax)| value(scalar, rax)),
                    None,
                )
            }
            None => {
                let result = self.result.map(|rax| self.capture.result(rax));
                let (value, error) = (
                    result.map(|result| Value::Number(result.0)),
                    result.and_then(|result| result.1),
                );
                (self.capture.name().into(), self.capture.arguments(), value, error)
            }
        };
        Call { time, caller, vcpu, name, is_32_bit, arguments, result, error }
    }
}

fn argument(name: &str, scalar: Scalar, register: u64, text: &[u8]) -> Argument {
    let (value, is_cut) = match (scalar, text) {
        (Scalar::Text, []) if register != 0 => (Value::Unreadable(register), false),
        (Scalar::Text, [text @ .., 0]) => (Value::Text(GuestText::from(text)), false),
        (Scalar::Text, [_, ..]) => (Value::Text(GuestText::from(text)), true),
        _ => (value(scalar, register), false),
    };
    Argument { name: name.into(), value, is_cut }
}

fn value(scalar: Scalar, register: u64) -> Value {
    let Scalar::Integer(bytes, is_signed) = scalar else { return Value::Address(register) };
    let unused = 64 - 8 * u32::from(bytes);
    match register << unused {
        bits if is_signed => Value::Number(bits as i64 >> unused),
        // An `unsigned long` this large is an address.
        bits => i64::try_from(bits >> unused).map_or(Value::Address(register), Value::Number),
    }
}
