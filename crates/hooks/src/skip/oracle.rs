//! Compares every accepted form with a single step of this host's processor.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::null_mut;

use fastrand::Rng;
use iced_x86::{Code, OpKind, Register, RflagsBits};

use super::tests::decode;
use super::*;

/// Low enough for an absolute address in an instruction.
const START: u64 = 0x1000_0000;
const SIZE: usize = 8192;
const ADJUST: u64 = 1 << 4;
const DIRECTION: u64 = 1 << 10;
const FLAGS: u64 = flags::STATUS | DIRECTION | flags::RESUME | flags::ALIGNMENT_CHECK;

/// A stopped child, and the memory at `START` that it shares with this process.
struct Child {
    pid: libc::pid_t,
    memory: *mut [u8; SIZE],
}

impl Child {
    fn start() -> Self {
        let rights = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let kind = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the mapping replaces nothing, and the child makes only system calls.
        unsafe {
            let memory = libc::mmap(START as *mut _, SIZE, rights, kind, -1, 0);
            assert_eq!(memory as u64, START);
            let pid = libc::fork();
            if pid == 0 {
                if libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) == 0 {
                    libc::kill(libc::getpid(), libc::SIGSTOP);
                }
                libc::_exit(1);
            }
            assert!(pid > 0);
            let child = Self { pid, memory: memory.cast() };
            assert_eq!(child.wait(), libc::SIGSTOP);
            child.trace(libc::PTRACE_SETOPTIONS as _, libc::PTRACE_O_EXITKILL as usize as *mut _);
            child
        }
    }

    /// The signal that stops it next.
    fn wait(&self) -> i32 {
        let mut status = 0;
        // SAFETY: the status outlives the call.
        assert_eq!(unsafe { libc::waitpid(self.pid, &mut status, 0) }, self.pid);
        assert!(libc::WIFSTOPPED(status), "the child cannot be traced");
        libc::WSTOPSIG(status)
    }

    fn trace(&self, request: u32, data: *mut libc::user_regs_struct) {
        // SAFETY: callers pass whole registers where the request takes any.
        assert_eq!(unsafe { libc::ptrace(request as _, self.pid, 0usize, data) }, 0);
    }

    /// Steps once, and returns the signal that followed.
    fn step(&self, context: &mut Context, memory: &mut Scratch) -> i32 {
        fn general(r: &mut libc::user_regs_struct) -> [&mut u64; 16] {
            [
                &mut r.rax, &mut r.rcx, &mut r.rdx, &mut r.rbx, &mut r.rsp, &mut r.rbp, &mut r.rsi,
                &mut r.rdi, &mut r.r8, &mut r.r9, &mut r.r10, &mut r.r11, &mut r.r12, &mut r.r13,
                &mut r.r14, &mut r.r15,
            ]
        }
        // SAFETY: the registers are plain numbers.
        let mut r: libc::user_regs_struct = unsafe { std::mem::zeroed() };
        self.trace(libc::PTRACE_GETREGS as _, &mut r);
        general(&mut r).into_iter().zip(context.general).for_each(|(to, from)| *to = from);
        (r.rip, r.eflags) = (context.rip, context.rflags);
        (r.fs_base, r.gs_base) = (context.fs_base, context.gs_base);
        // Or the kernel might restart the call in which the child stopped.
        r.orig_rax = u64::MAX;
        self.trace(libc::PTRACE_SETREGS as _, &mut r);
        // SAFETY: the mapping has this size, and the child is stopped.
        unsafe { self.memory.write(memory.0) };
        self.trace(libc::PTRACE_SINGLESTEP as _, null_mut());
        let signal = self.wait();
        // SAFETY: as above.
        memory.0 = unsafe { self.memory.read() };
        self.trace(libc::PTRACE_GETREGS as _, &mut r);
        context.general = general(&mut r).map(|register| *register);
        (context.rip, context.rflags) = (r.rip, r.eflags & FLAGS);
        signal
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: both the child and the mapping belong to this value.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            libc::waitpid(self.pid, null_mut(), 0);
            libc::munmap(self.memory.cast(), SIZE);
        }
    }
}

#[derive(Clone)]
struct Scratch([u8; SIZE]);

impl Scratch {
    fn range(&mut self, at: VirtAddr, length: usize) -> Option<&mut [u8]> {
        self.0.get_mut(at.0.checked_sub(START)? as usize..)?.get_mut(..length)
    }
}

impl Data for Scratch {
    fn load(&mut self, at: VirtAddr, into: &mut [u8]) -> bool {
        self.range(at, into.len()).map(|bytes| into.copy_from_slice(bytes)).is_some()
    }

    fn store(&mut self, at: VirtAddr, bytes: &[u8]) -> bool {
        self.range(at, bytes.len()).map(|into| into.copy_from_slice(bytes)).is_some()
    }
}

/// An opcode, and whether its operand is in memory.
type Form = (Code, bool);

fn form(instruction: &Instruction) -> Form {
    (instruction.code(), instruction.op_kinds().any(|kind| kind == OpKind::Memory))
}

/// The prefix and the opcode of an instruction, with the byte after them.
type Template = (&'static [u8], Vec<u8>);

/// Tries every opcode, so that no form can be accepted without being tested.
fn templates() -> BTreeMap<Form, Vec<Template>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    let is_prefix = |byte| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67);
    for prefix in [&[][..], &[0x48], &[0x66], &[0xf3]] {
        for escape in [&[][..], &[0x0f]] {
            for [opcode, next] in (0..=u16::MAX).map(u16::to_be_bytes) {
                if escape.is_empty() && (is_prefix(opcode) || opcode == 0x0f || opcode == 0xf3) {
                    continue;
                }
                let body = [escape, &[opcode, next]].concat();
                let instruction = decode(&[prefix, &body, &[0; 12]].concat());
                if Skip::new(&instruction).is_some() {
                    found.entry(form(&instruction)).or_default().push((prefix, body));
                }
            }
        }
    }
    found
}

fn pointer(rng: &mut Rng) -> u64 {
    START + rng.u64(..SIZE as u64)
}

fn small(rng: &mut Rng) -> u64 {
    rng.i64(-200..200) as u64
}

/// Often usable in an address, and often at the edge of a carry.
fn number(rng: &mut Rng) -> u64 {
    match rng.u8(..8) {
        0..3 => pointer(rng),
        3..5 => small(rng),
        5 => [0, 1 << 31, 1 << 32, 1 << 63][rng.usize(..4)] ^ rng.i64(-1..=1) as u64,
        _ => rng.u64(..),
    }
}

fn vary((prefix, body): &Template, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    while rng.u8(..3) == 0 {
        let all = [0x64, 0x65, 0x64, 0x65, 0x26, 0x2e, 0x36, 0x3e, 0x66, 0x67, 0xf2, 0xf3, 0x4f];
        bytes.extend(rng.choice(all));
    }
    bytes.extend(*prefix);
    if rng.bool() {
        bytes.push(0x40 | rng.u8(..16));
    }
    bytes.extend(body);
    // The byte that names base and index, often as neither.
    if body.last().is_some_and(|modrm| modrm & 7 == 4) {
        bytes.push(if rng.bool() { 0x25 } else { rng.u8(..) });
    }
    bytes.extend([number(rng), number(rng)].map(u64::to_le_bytes).as_flattened());
    bytes
}

/// Runs it both ways with random registers, if it is accepted.
fn compare(
    bytes: &[u8],
    child: &Child,
    memory: &mut Scratch,
    rng: &mut Rng,
) -> Option<Instruction> {
    let instruction = decode(bytes);
    let skip = Skip::new(&instruction)?;
    let bytes = &bytes[..instruction.len()];
    let mut base = || if rng.bool() { pointer(rng) } else { rng.u64(..200) };
    let (fs_base, gs_base, other_gs_base) = (base(), base(), base());
    let before = Context {
        general: std::array::from_fn(|_| number(rng)),
        rip: START + rng.u64(..SIZE as u64 - 15),
        rflags: rng.u64(..) & FLAGS,
        fs_base,
        gs_base,
        other_gs_base,
        is_user: true,
        is_64_bit: true,
        ..Context::default()
    };
    memory.store(before.stack(), &number(rng).to_le_bytes());
    assert!(memory.store(VirtAddr(before.rip), bytes));

    let (mut ours, mut our_memory) = (before, memory.clone());
    let has_run = skip.run(&mut ours, &mut our_memory);
    assert!(our_memory.0 == memory.0 || (has_run && skip.stores()), "{bytes:02x?}");
    if !has_run {
        assert_eq!(ours, before, "{bytes:02x?}");
        return None;
    }
    let mut real = before;
    assert_eq!(child.step(&mut real, memory), libc::SIGTRAP, "{bytes:02x?} {before:x?}");
    if instruction.rflags_undefined() & RflagsBits::AF != 0 {
        real.rflags = (real.rflags & !ADJUST) | (ours.rflags & ADJUST);
    }
    assert!(ours == real, "{bytes:02x?}\nfrom {before:x?}\nours {ours:x?}\nreal {real:x?}");
    assert!(our_memory.0 == memory.0, "{bytes:02x?} {before:x?}");
    Some(instruction)
}

#[test]
fn whatever_is_accepted_does_what_the_processor_does() {
    let (child, rng) = (Child::start(), &mut Rng::with_seed(1));
    let memory = &mut Scratch(std::array::from_fn(|_| rng.u8(..)));
    let templates = templates();
    assert_eq!(templates.len(), 148);

    let mut loads = Vec::new();
    for (wanted, templates) in &templates {
        let needed = if wanted.1 { 400 } else { 100 };
        let steps = (0..needed * 200).filter_map(|_| {
            let bytes = vary(&templates[rng.usize(..templates.len())], rng);
            compare(&bytes, &child, memory, rng).filter(|ran| form(ran) == *wanted)
        });
        let steps: Vec<_> = steps.take(needed).collect();
        assert_eq!(steps.len(), needed, "{wanted:?}");
        let is_load = |ran: &_| matches!(Skip::new(ran).unwrap().action, Action::Load { .. });
        loads.extend(steps.into_iter().filter(is_load));
    }
    // A wrong address would mostly miss the scratch memory, and be declined.
    let count = |is: fn(&Instruction) -> bool| loads.iter().filter(|load| is(load)).count();
    let counts = [
        count(|load| load.memory_segment() == Register::FS),
        count(|load| load.memory_segment() == Register::GS),
        count(|load| load.memory_base() == Register::RIP),
        count(|load| load.memory_base() == Register::None),
        count(|load| load.memory_index() != Register::None && load.memory_index_scale() > 1),
    ];
    assert!(counts.iter().all(|&count| count >= 20), "{counts:?}");

    let mut steps = 0;
    for _ in 0..40_000 {
        if let Some(ran) = compare(&rng.u128(..).to_le_bytes(), &child, memory, rng) {
            assert!(templates.contains_key(&form(&ran)), "{:?}", ran.code());
            steps += 1;
        }
    }
    assert!(steps >= 4000, "{steps}");
}
