//! Values from words, and from the bytes that were copied.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};

use exoscope_memory::PAGE_SIZE;

use super::Value;
use super::constants::{Set, hex};
use super::copy::number;
use super::table::Kind;

/// All of `struct open_how`.
pub(super) const OPEN_HOW_BYTES: usize = 24;
/// `struct clone_args` up to the end of `exit_signal`.
pub(super) const CLONE_ARGUMENTS_BYTES: usize = 40;

const AT_FDCWD: i32 = -100;
const AF_UNIX: u64 = 1;
const AF_INET: u64 = 2;
const AF_INET6: u64 = 10;

/// The argument that `words` start with, unless it needs a copy.
pub(super) fn plain(kind: Kind, words: &[u64], is_32_bit: bool) -> Option<Value> {
    let word = words[0];
    Some(match kind {
        Kind::Directory if word as i32 == AT_FDCWD => Value::Symbol("AT_FDCWD".into()),
        Kind::Int | Kind::Directory => Value::Number((word as i32).into()),
        Kind::Long if is_32_bit => Value::Number((word as i32).into()),
        Kind::Long | Kind::Size => Value::Number(word as i64),
        // All ones means "leave it as it is".
        Kind::Id if word as u32 == u32::MAX => Value::Number(-1),
        Kind::Id16 if word as u16 == u16::MAX => Value::Number(-1),
        Kind::Id | Kind::Unsigned => Value::Number((word as u32).into()),
        Kind::Id16 => Value::Number((word as u16).into()),
        Kind::Split => Value::Number((words[1] << 32 | word) as i64),
        Kind::Pages => Value::Number(word.wrapping_mul(PAGE_SIZE) as i64),
        Kind::Hex => Value::Symbol(hex((word as u32).into())),
        Kind::LongHex => Value::Symbol(hex(word)),
        Kind::Mode => Value::Symbol(mode((word as u16).into())),
        Kind::Named(set) => set.describe(word),
        Kind::Pointer => Value::Address(word),
        _ => return None,
    })
}

fn mode(bits: u64) -> String {
    format!("0{bits:03o}")
}

/// Each text ends with a NUL, except one that was cut.
pub(super) fn list(bytes: &[u8]) -> Value {
    let texts = bytes.split_inclusive(|&byte| byte == 0);
    Value::List(texts.map(|text| text.strip_suffix(&[0]).unwrap_or(text).into()).collect())
}

/// An address of another family, or one that is too short, is shown by its family alone.
pub(super) fn socket_address(at: u64, bytes: &[u8]) -> Value {
    let Some((family, rest)) = bytes.split_at_checked(2) else { return Value::Address(at) };
    match (number(family), rest) {
        (AF_UNIX, [0, name @ ..]) => Value::Text([b"@", name].concat()[..].into()),
        (AF_UNIX, [_, ..]) => {
            Value::Text(rest.split(|&byte| byte == 0).next().unwrap_or(rest).into())
        }
        (AF_INET, &[high, low, a, b, c, d, ..]) => {
            let port = u16::from_be_bytes([high, low]);
            Value::Symbol(SocketAddrV4::new(Ipv4Addr::new(a, b, c, d), port).to_string())
        }
        (AF_INET6, &[high, low, ..]) if rest.len() >= 22 => {
            let host = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|index| rest[6 + index]));
            let scope = rest.get(22..26).map_or(0, number) as u32;
            let port = u16::from_be_bytes([high, low]);
            Value::Symbol(SocketAddrV6::new(host, port, 0, scope).to_string())
        }
        (family, _) => Set::named("family").describe(family),
    }
}

/// Both structures are arrays of 64-bit fields, for 32-bit callers too.
fn field(bytes: &[u8], index: usize) -> u64 {
    bytes.chunks(8).nth(index).map_or(0, number)
}

pub(super) fn open_how(bytes: &[u8]) -> Value {
    let flags = Set::named("open_how_flags").describe(field(bytes, 0));
    let resolve = Set::named("resolve").describe(field(bytes, 2));
    Value::Symbol(format!("{{flags={flags}, mode={}, resolve={resolve}}}", mode(field(bytes, 1))))
}

pub(super) fn clone_arguments(bytes: &[u8]) -> Value {
    let flags = Set::named("clone3").describe(field(bytes, 0));
    let signal = Set::named("signal").describe(field(bytes, 4));
    Value::Symbol(format!("{{flags={flags}, exit_signal={signal}}}"))
}
