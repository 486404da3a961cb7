//! What is accepted, and what is declined. The results are checked in `oracle`.

use iced_x86::{Decoder, DecoderOptions};

use super::*;

/// Not where any test runs an instruction, so that each shows independence of position.
const DECODED_AT: u64 = 0xffff_ffff_8100_0000;

pub(super) fn decode(bytes: &[u8]) -> Instruction {
    Decoder::with_ip(64, bytes, DECODED_AT, DecoderOptions::NONE).decode()
}

fn digest(hex: &str) -> Option<Skip> {
    let bytes: Vec<u8> = hex.split(' ').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    let instruction = decode(&bytes);
    assert!(!instruction.is_invalid() && instruction.len() == bytes.len(), "{hex}");
    Skip::new(&instruction)
}

/// Memory that holds one word everywhere, or nothing.
struct Uniform {
    word: Option<u64>,
    stores: usize,
}

impl Data for Uniform {
    fn load(&mut self, _: VirtAddr, into: &mut [u8]) -> bool {
        self.word.map(|word| into.copy_from_slice(&word.to_le_bytes()[..into.len()])).is_some()
    }

    fn store(&mut self, _: VirtAddr, _: &[u8]) -> bool {
        self.stores += usize::from(self.word.is_some());
        self.word.is_some()
    }
}

/// Whether it runs after a change to an ordinary context. If not, it must have changed nothing.
fn runs(hex: &str, word: Option<u64>, change: impl Fn(&mut Context)) -> bool {
    let mut before =
        Context { general: [0x8000; 16], rip: 0x1000, is_64_bit: true, ..Context::default() };
    before.rflags = flags::RESUME;
    change(&mut before);
    let (mut after, mut data) = (before, Uniform { word, stores: 0 });
    let has_run = digest(hex).unwrap().run(&mut after, &mut data);
    if has_run {
        assert_eq!(after.rflags & flags::RESUME, 0, "{hex}");
    } else {
        assert_eq!((after, data.stores), (before, 0), "{hex}");
    }
    has_run
}

const NOP: &str = "0f 1f 44 00 00";
const ENDBR: &str = "f3 0f 1e fa";
const CALL: &str = "e8 00 10 00 00";
const RET: &str = "c3";
const TOUCHING: [&str; 5] = ["55", "5d", "48 8b 07", CALL, RET];

#[test]
fn what_functions_start_with_is_accepted() {
    for (name, hex) in [
        ("nop", "90"),
        ("two-byte nop", "66 90"),
        ("ftrace's nop", NOP),
        ("sealed endbr64", "66 0f 1f 00"),
        ("padding", "66 66 2e 0f 1f 84 00 00 00 00 00"),
        ("endbr64", ENDBR),
        ("push r15", "41 57"),
        ("push 1", "6a 01"),
        ("mov rbp, rsp", "48 89 e5"),
        ("mov eax, 39", "b8 27 00 00 00"),
        ("mov rax, gs:[0x28]", "65 48 8b 04 25 28 00 00 00"),
        ("mov eax, fs:[0x18]", "64 8b 04 25 18 00 00 00"),
        ("mov rax, gs:[rip+1]", "65 48 8b 05 01 00 00 00"),
        ("movzx eax, ah", "0f b6 c4"),
        ("movsxd rax, edi", "48 63 c7"),
        ("lea rdi, [rip-1]", "48 8d 3d ff ff ff ff"),
        ("sub rsp, 8", "48 83 ec 08"),
        ("a static call that returns 0", "2e 2e 2e 31 c0"),
        ("test rdi, rdi", "48 85 ff"),
        ("jne", "75 10"),
        ("jmp", "e9 00 10 00 00"),
        ("call", CALL),
        ("cs call", "2e e8 00 10 00 00"),
        ("ret", RET),
        ("repz ret", "f3 c3"),
    ] {
        assert!(digest(hex).is_some() && runs(hex, Some(0), |_| {}), "{name}");
    }
}

#[test]
fn everything_doubtful_is_declined() {
    for (name, hex) in [
        ("syscall", "0f 05"),
        ("lock add", "f0 48 01 07"),
        ("rep movsb", "f3 a4"),
        ("int3", "cc"),
        ("div", "48 f7 f1"),
        ("pxor", "66 0f ef c0"),
        ("movaps", "0f 28 c1"),
        ("mov to memory", "48 89 07"),
        ("mov of an immediate to memory", "c7 07 00 00 00 00"),
        ("add to memory", "48 01 07"),
        ("pop to memory", "8f 07"),
        ("push from memory", "ff 37"),
        ("push fs", "0f a0"),
        ("popf", "9d"),
        ("mov from cr3", "0f 20 d8"),
        ("mov to ss", "8e d0"),
        ("xchg r8d, eax", "41 90"),
        ("pause", "f3 90"),
        ("rdssp", "f3 48 0f 1e c8"),
        ("16-bit mov", "66 89 c8"),
        ("16-bit add", "66 01 c8"),
        ("8-bit xor", "30 c0"),
        ("16-bit push", "66 50"),
        ("ret with an operand size", "66 c3"),
        ("call with an operand size", "66 e8 00 00 00 00"),
        ("jne with an operand size", "66 75 00"),
        ("32-bit base", "67 8b 07"),
        ("32-bit absolute address", "67 8b 04 25 00 10 00 00"),
        ("eip-relative", "67 8b 05 00 00 00 00"),
        ("ret 8", "c2 08 00"),
        ("far ret", "cb"),
        ("call rax", "ff d0"),
        ("jrcxz", "e3 00"),
    ] {
        assert!(digest(hex).is_none(), "{name}");
    }
    assert!(Skip::new(&Decoder::new(32, &[0x90], DecoderOptions::NONE).decode()).is_none());
    assert!(Skip::new(&decode(&[0x0f])).is_none());
}

#[test]
fn nothing_runs_under_a_debugger_or_outside_64_bit_mode() {
    assert!(!runs(NOP, Some(0), |context| context.is_64_bit = false));
    assert!(!runs(NOP, Some(0), |context| context.has_watchpoints = true));
    assert!(!runs(NOP, Some(0), |context| context.rflags |= flags::TRAP));
}

#[test]
fn memory_that_could_fault_is_left_to_the_processor() {
    let checked = |is_user| {
        move |context: &mut Context| {
            context.is_user = is_user;
            context.rflags |= flags::ALIGNMENT_CHECK;
        }
    };
    for hex in TOUCHING {
        assert!(!runs(hex, None, |_| {}), "{hex}");
        assert!(!runs(hex, Some(0), |context| context.general = [1 << 60; 16]), "{hex}");
        assert!(!runs(hex, Some(0), checked(true)) && runs(hex, Some(0), checked(false)), "{hex}");
    }
    assert!(runs(NOP, None, checked(true)));
    assert!(!runs("5d", Some(0), |context| context.general = [(1 << 47) - 4; 16]));
    assert!(!runs("5d", Some(0), |context| context.general = [u64::MAX; 16]));
}

#[test]
fn rip_stays_canonical() {
    for hex in [CALL, "eb 7f", "75 7f", "66 66 2e 0f 1f 84 00 00 00 00 00"] {
        assert!(!runs(hex, Some(0), |context| context.rip = (1 << 47) - 11), "{hex}");
    }
    assert!(!runs(RET, Some(1 << 47), |_| {}));
    assert!(runs(RET, Some(1 << 47), |context| context.cr4 = CR4_FIVE_LEVELS));
    assert!(!runs(RET, Some(1 << 56), |context| context.cr4 = CR4_FIVE_LEVELS));
}

#[test]
fn control_flow_protection_is_left_to_the_processor() {
    for (hex, in_kernel, in_user) in
        [(ENDBR, false, false), (CALL, true, false), (RET, true, false), ("55", true, true)]
    {
        let with = |is_user| runs(hex, Some(0), |c| (c.cr4, c.is_user) = (CR4_CET, is_user));
        assert_eq!((with(false), with(true)), (in_kernel, in_user), "{hex}");
    }
}

#[test]
fn a_digest_is_small() {
    assert!(size_of::<Skip>() <= 32);
}
