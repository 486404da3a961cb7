//! Selections and captures, against made-up kernels and processes.

use std::cell::RefCell;
use std::collections::BTreeSet;

use exoscope_linux::Calls;
use exoscope_memory::{PAGE_SIZE, VirtAddr};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::copy::{MAX_LIST_BYTES, MAX_LIST_TEXTS, MAX_TEXT};
use super::table::{CALLS, Kind, Way};
use super::*;

const START: u64 = 0x1_0000;
const AT_FDCWD: u64 = -100i64 as u64;

fn select(names: &str) -> Selection {
    Selection::new(&names.split(',').map(String::from).collect::<Vec<_>>()).unwrap()
}

/// What is trapped in a kernel that has every function, each at an address of its own.
fn trapped(names: &str) -> Vec<String> {
    let symbols = RefCell::new(Vec::new());
    let (entries, _) = select(names).entries(|symbol| {
        symbols.borrow_mut().push(symbol.to_owned());
        Some(VirtAddr(symbols.borrow().len() as u64 - 1))
    });
    entries.iter().map(|entry| symbols.borrow()[entry.address.0 as usize].clone()).collect()
}

fn ways() -> impl Iterator<Item = &'static Way> {
    CALLS.iter().flat_map(|call| &call.ways)
}

fn begin(symbol: &str, words: &[u64]) -> Capture {
    let (entries, _) = select("all").entries(|name| (name == symbol).then_some(VirtAddr(1)));
    assert_eq!(entries.len(), 1, "{symbol}");
    let mut capture = Capture::default();
    let registers = std::array::from_fn(|index| words.get(index).copied().unwrap_or(0xdead));
    capture.begin(&entries[0], symbol.starts_with("__ia32"), registers);
    capture
}

/// Memory from `START` on, in whole pages.
#[derive(Default)]
struct Process {
    bytes: Vec<u8>,
    absent: Vec<u64>,
}

impl Process {
    fn put(&mut self, bytes: &[u8]) -> u64 {
        self.bytes.extend(bytes);
        START + (self.bytes.len() - bytes.len()) as u64
    }

    fn text(&mut self, text: &str) -> u64 {
        self.put(&[text.as_bytes(), &[0]].concat())
    }

    fn words(&mut self, width: usize, words: &[u64]) -> u64 {
        let bytes = words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(width));
        self.put(&bytes.collect::<Vec<_>>())
    }

    fn fetch(&self, capture: &mut Capture) -> bool {
        capture.fetch(&mut |at, into| {
            assert!(at.page_offset() + into.len() as u64 <= PAGE_SIZE && !into.is_empty());
            let Some(offset) = at.0.checked_sub(START) else { return false };
            for (byte, index) in into.iter_mut().zip(offset as usize..) {
                *byte = self.bytes.get(index).copied().unwrap_or(0);
            }
            let page = offset / PAGE_SIZE;
            page * PAGE_SIZE < self.bytes.len() as u64 && !self.absent.contains(&page)
        })
    }

    fn show(&self, symbol: &str, words: &[u64]) -> String {
        let mut capture = begin(symbol, words);
        assert!(self.fetch(&mut capture), "{symbol}");
        line(&capture)
    }
}

fn line(capture: &Capture) -> String {
    let arguments: Vec<_> = capture.arguments().iter().map(Argument::to_string).collect();
    format!("{}({})", capture.name(), arguments.join(", "))
}

#[test]
fn the_table_has_exactly_the_calls_of_x86_64() {
    let ours: Vec<_> = ways().filter(|way| !way.is_i386).map(|way| way.name).collect();
    assert_eq!(ours, (0..1024).filter_map(|number| Calls::X86_64.name(number)).collect::<Vec<_>>());
    let others = CALLS[ours.len()..].iter().map(|call| call.name).collect::<Vec<_>>().join(" ");
    assert_eq!(others, "stime nice signal sgetmask ssetmask socketcall ipc bdflush");
}

#[test]
fn every_name_and_function_means_one_call_whose_arguments_fit_six_words() {
    let mut owners = std::collections::BTreeMap::new();
    for way in ways() {
        for key in way.symbols.iter().map(String::as_str).chain([way.name]) {
            assert_eq!(*owners.entry(key).or_insert(way.call), way.call, "{key}");
        }
        let names: BTreeSet<_> = way.parameters.iter().map(|parameter| parameter.name).collect();
        assert_eq!(names.len(), way.parameters.len(), "{}", way.name);
        for (index, parameter) in way.parameters.iter().enumerate() {
            let takes_next =
                matches!(parameter.kind, Kind::Split | Kind::Counted | Kind::SocketAddress);
            assert!(parameter.place + usize::from(takes_next) < 6, "{}", way.name);
            assert!(!way.has_block || parameter.place == index, "{}", way.name);
        }
    }
    assert!(owners.len() > 1200);
}

#[test]
fn a_call_is_trapped_in_every_way_that_does_its_job() {
    for (name, functions) in [
        (" OpenAt ", "x64_sys_openat ia32_compat_sys_openat"),
        ("chown32", "x64_sys_chown ia32_sys_chown16 ia32_sys_chown"),
        ("mmap", "x64_sys_mmap ia32_compat_sys_ia32_mmap ia32_sys_mmap_pgoff"),
        (
            "stat",
            "x64_sys_newstat ia32_sys_stat ia32_compat_sys_newstat ia32_compat_sys_ia32_stat64",
        ),
        ("umount2", "x64_sys_umount ia32_sys_oldumount ia32_sys_umount"),
        ("futex", "x64_sys_futex ia32_sys_futex_time32 ia32_sys_futex"),
        ("accept", "x64_sys_accept ia32_compat_sys_socketcall"),
        ("shmget", "x64_sys_shmget ia32_sys_shmget ia32_compat_sys_ipc"),
        ("socketcall", "ia32_compat_sys_socketcall"),
        // Kernels have a compat function of this name, which no table uses.
        ("process_vm_writev", "x64_sys_process_vm_writev ia32_sys_process_vm_writev"),
        ("read,write", "x64_sys_read x64_sys_write ia32_sys_read ia32_sys_write"),
    ] {
        assert_eq!(trapped(name).join(" ").replace("__", ""), functions);
    }
}

#[test]
fn groups_hold_their_calls_and_no_others() {
    for (group, inside, outside) in [
        ("file", "openat", "read"),
        ("%process", "execve", "getpid"),
        ("NETWORK", "connect", "close"),
        ("signal", "kill", "fork"),
        ("memory", "mprotect", "read"),
        ("desc", "close", "unlink"),
        ("creds", "setuid", "chown"),
        ("module", "bpf", "mount"),
    ] {
        let has = |call| trapped(group).contains(&format!("__x64_sys_{call}"));
        assert!(has(inside) && !has(outside), "{group}");
    }
}

#[test]
fn an_unknown_name_comes_with_suggestions() {
    for (name, meant) in [("opne", "open"), ("%netwrok", "%network"), ("%read", "read")] {
        let error = Selection::new(&["read".into(), format!(" {name}")]).unwrap_err();
        assert_eq!((&*error.name, &*error.nearest[0]), (name, meant));
    }
    assert!(Selection::new(&[String::new()]).is_err());
}

#[test]
fn an_address_is_trapped_once_and_only_named_calls_are_missed() {
    let (entries, lacking) = select("mseal,memory,getpid")
        .entries(|symbol| symbol.ends_with("_sys_getpid").then_some(VirtAddr(1)));
    assert_eq!((entries.len(), entries[0].call, lacking), (1, "getpid", vec!["mseal"]));
    assert!(!entries[0].way.is_i386);
}

#[test]
fn calls_of_x86_64_read_as_in_their_manuals() {
    let p = &mut Process::default();
    let (path, odd) = (p.text("/tmp/a"), p.text("say \"hi\"\\\n\x1b"));
    let (empty, name) = (p.text(""), p.text("0123456789abcdefgh"));
    let argv = p.words(8, &[path, empty, odd, 0]);
    let how = p.words(8, &[0o2000002, 0, 8]);
    let clone = p.words(8, &[0x1_0000_4100, 0, 0, 0, 17]);
    let cases: &[(&str, &[u64], &str)] = &[
        (
            "openat",
            &[AT_FDCWD, path, 0x1_4000_0041, 0o640],
            r#"dirfd=AT_FDCWD, path="/tmp/a", flags=O_WRONLY|O_CREAT|0x40000000, mode=0640"#,
        ),
        ("open", &[0, 0o20200000, 0], "path=NULL, flags=O_RDONLY|O_TMPFILE, mode=0000"),
        (
            "openat2",
            &[3, empty, how, 24],
            r#"dirfd=3, path="", how={flags=O_RDWR|O_CLOEXEC, mode=0000, resolve=RESOLVE_BENEATH}, size=24"#,
        ),
        ("unlinkat", &[3, path, 0x200], r#"dirfd=3, path="/tmp/a", flags=AT_REMOVEDIR"#),
        (
            "execve",
            &[path, argv, 0x7000],
            r#"path="/tmp/a", argv=["/tmp/a", "", "say \"hi\"\\\n\u{1b}"], envp=0x7000"#,
        ),
        ("write", &[1, path, 6], "fd=1, buf=0x10000, count=6"),
        (
            "mmap",
            &[0, 4096, 7, 0x22, 0xffff_ffff, 0],
            "addr=NULL, len=4096, prot=PROT_READ|PROT_WRITE|PROT_EXEC, flags=MAP_PRIVATE|MAP_ANONYMOUS, fd=-1, offset=0",
        ),
        (
            "clone",
            &[0x4111, 0, 1, 2, 3],
            "flags=CLONE_VM|CLONE_VFORK|SIGCHLD, stack=NULL, parent_tid=0x1, child_tid=0x2, tls=0x3",
        ),
        (
            "clone3",
            &[clone, 88],
            "args={flags=CLONE_VM|CLONE_VFORK|CLONE_CLEAR_SIGHAND, exit_signal=SIGCHLD}, size=88",
        ),
        ("kill", &[u64::MAX, 1 << 32 | 9], "pid=-1, sig=SIGKILL"),
        ("kill", &[1, 64], "pid=1, sig=64"),
        ("socket", &[10, 0x80001, 0], "domain=AF_INET6, type=SOCK_STREAM|SOCK_CLOEXEC, protocol=0"),
        (
            "mount",
            &[path, path, 0, 0x5000, 0],
            r#"source="/tmp/a", target="/tmp/a", type=NULL, flags=MS_BIND|MS_REC, data=NULL"#,
        ),
        ("ptrace", &[16, 7, 0, 0], "request=PTRACE_ATTACH, pid=7, addr=NULL, data=NULL"),
        (
            "prctl",
            &[15, name, 0, 0, 0],
            r#"option=PR_SET_NAME, arg2="0123456789abcde", arg3=NULL, arg4=NULL, arg5=NULL"#,
        ),
        (
            "prctl",
            &[38, 1, 0, 0, 0],
            "option=PR_SET_NO_NEW_PRIVS, arg2=0x1, arg3=NULL, arg4=NULL, arg5=NULL",
        ),
        ("bpf", &[5, 0x7000, 128], "cmd=BPF_PROG_LOAD, attr=0x7000, size=128"),
        ("finit_module", &[3, empty, 0], r#"fd=3, params="", flags=0"#),
        ("sethostname", &[name, 3], r#"name="012", len=3"#),
        ("chdir", &[0xffff_ffff_8100_0000], "path=<unreadable 0xffffffff81000000>"),
        ("getpid", &[], ""),
    ];
    for (call, words, shown) in cases {
        assert_eq!(p.show(&format!("__x64_sys_{call}"), words), format!("{call}({shown})"));
    }
}

#[test]
fn calls_of_i386_are_read_in_their_own_layouts() {
    let p = &mut Process::default();
    let path = p.text("a");
    let argv = p.words(4, &[path, path, 0]);
    let address = p.put(&[2, 0, 0, 9, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
    let header = p.words(4, &[address, 16]);
    let (connect, send) = (p.words(4, &[3, address, 16]), p.words(4, &[3, header, 0x4000]));
    let map = p.words(4, &[0, 1, 0, 1, 3, 0x8000_0000]);
    let cases: &[(&str, &[u64], &str)] = &[
        (
            "compat_sys_execve",
            &[7 << 32 | path, argv, 0],
            r#"execve(path="a", argv=["a", "a"], envp=NULL)"#,
        ),
        ("compat_sys_socketcall", &[3, connect], "connect(fd=3, addr=127.0.0.1:9, addrlen=16)"),
        (
            "compat_sys_socketcall",
            &[16, send],
            "sendmsg(fd=3, msg_name=127.0.0.1:9, flags=MSG_NOSIGNAL)",
        ),
        ("compat_sys_socketcall", &[3, 0], "connect(args=NULL)"),
        ("compat_sys_socketcall", &[99, 1], "socketcall(call=99, args=0x1)"),
        (
            "compat_sys_ipc",
            &[1 << 16 | 23, 5, 4096, 0x380],
            "shmget(key=5, size=4096, shmflg=0x380)",
        ),
        (
            "compat_sys_ia32_mmap",
            &[map],
            "mmap(addr=NULL, len=1, prot=PROT_NONE, flags=MAP_SHARED, fd=3, offset=2147483648)",
        ),
        (
            "sys_mmap_pgoff",
            &[0, 1, 1, 2, 3, 2],
            "mmap(addr=NULL, len=1, prot=PROT_READ, flags=MAP_PRIVATE, fd=3, offset=8192)",
        ),
        (
            "compat_sys_ia32_clone",
            &[17, 0, 1, 2, 3],
            "clone(flags=SIGCHLD, stack=NULL, parent_tid=0x1, tls=0x2, child_tid=0x3)",
        ),
        ("sys_chown16", &[path, 0x1_0000, 0xffff], r#"chown(path="a", owner=0, group=-1)"#),
        (
            "sys_ia32_pread64",
            &[3, 0, 1, 2, 1],
            "pread64(fd=3, buf=NULL, count=1, offset=4294967298)",
        ),
        ("compat_sys_lseek", &[3, 0xffff_fffe, 1], "lseek(fd=3, offset=-2, whence=1)"),
    ];
    for (function, words, shown) in cases {
        assert_eq!(p.show(&format!("__ia32_{function}"), words), *shown);
    }
}

#[test]
fn socket_addresses_are_read_no_further_than_their_length() {
    let six = [&[10, 0, 0, 80][..], &[0; 19], &[1, 2, 0, 0, 0]].concat();
    for (bytes, length, shown) in [
        (&six[..], 24, "[::1]:80"),
        (&six, 28, "[::1%2]:80"),
        (&six, 23, "AF_INET6"),
        (&six, u64::MAX, "0x10000"),
        (b"\x01\0/run/a\0junk", 110, r#""/run/a""#),
        (b"\x01\0/run/a", 6, r#""/run""#),
        (b"\x01\0\0a\0bc", 6, r#""@a\0b""#),
        (b"\x10\0\0\0", 12, "AF_NETLINK"),
    ] {
        let p = &mut Process::default();
        let at = p.put(bytes);
        let header = p.words(8, &[at, length]);
        assert!(
            p.show("__x64_sys_bind", &[3, at, length]).contains(&format!(" addr={shown}, ")),
            "{shown}"
        );
        assert!(
            p.show("__x64_sys_sendmsg", &[3, header, 0]).contains(&format!("name={shown}, ")),
            "{shown}"
        );
    }
}

#[test]
fn a_sub_call_is_wanted_only_if_it_or_its_carrier_is_selected() {
    let connect = begin("__ia32_compat_sys_socketcall", &[3, START]);
    let wanted = ["connect", "socketcall", "network", "bind", "desc"];
    assert_eq!(
        wanted.map(|name| connect.is_wanted(&select(name))),
        [true, true, true, false, false]
    );
    assert_eq!(line(&connect), "connect(args=<unreadable 0x10000>)");
}

#[test]
fn a_later_fetch_goes_on_where_an_absent_page_stopped_the_first() {
    let p = &mut Process::default();
    p.put(&[0; 4094]);
    let path = p.text("/bin/sh");
    let mut capture = begin("__x64_sys_chdir", &[path]);
    for (absent, shown) in [(0, "<unreadable 0x10ffe>"), (1, r#""/b"..."#), (0, r#""/bin/sh""#)] {
        p.absent = vec![absent];
        assert_eq!(p.fetch(&mut capture), shown.ends_with('"'));
        assert_eq!(line(&capture), format!("chdir(path={shown})"));
    }
}

#[test]
fn what_is_over_a_limit_is_cut_and_its_buffer_can_be_given_back() {
    let exec = |length: usize, count| {
        let p = &mut Process::default();
        let text = p.text(&"x".repeat(length));
        let argv = p.words(8, &[vec![text; count], vec![0]].concat());
        let mut capture = begin("__x64_sys_execve", &[text, argv, 0]);
        assert!(p.fetch(&mut capture));
        let [path, argv, _] = &capture.arguments()[..] else { panic!() };
        let (Value::Text(text), Value::List(texts)) = (&path.value, &argv.value) else { panic!() };
        assert!(capture.bytes() >= text.as_bytes().len());
        capture.trim();
        assert!(capture.bytes() <= 2 * 4096);
        (text.as_bytes().len(), path.is_cut, texts.len(), argv.is_cut)
    };
    assert_eq!(exec(1, 0), (1, false, 0, false));
    assert_eq!(exec(1, 1024), (1, false, 1024, false));
    assert_eq!(exec(1, 1025), (1, false, 1024, true));
    assert_eq!(exec(4095, 32), (4095, false, 32, false));
    assert_eq!(exec(4095, 33), (4095, false, 32, true));
    assert_eq!(exec(200_000, 1), (4096, true, 1, true));
}

#[test]
fn results_are_as_wide_as_their_caller() {
    let (wide, narrow) = (begin("__x64_sys_execveat", &[]), begin("__ia32_sys_exit_group", &[]));
    assert_eq!(wide.result(-2i64 as u64), (-2, Some("ENOENT")));
    assert_eq!(wide.result(-512i64 as u64), (-512, Some("ERESTARTSYS")));
    assert_eq!(wide.result(0xffff_fffe), (0xffff_fffe, None));
    assert_eq!(narrow.result(0xffff_fffe), (-2, Some("ENOENT")));
    assert_eq!(narrow.result(0xffff_ffff_f7f0_0000), (0xf7f0_0000, None));
    assert!(wide.returns() && wide.is_exec() && !narrow.returns() && !narrow.is_exec());
}

/// A page of hostile bytes: endless text, pointers, socket addresses or noise.
fn hostile_page(seed: u64, page: u64) -> Vec<u8> {
    let rng = &mut fastrand::Rng::with_seed(seed ^ page);
    let style = rng.u8(..5);
    let word = |_| match style {
        0 => 0x2222_2222_2222_2222,
        1 => rng.u64(..1 << 14),
        2 => rng.u64(..1 << 14) << 32 | rng.u64(..1 << 14),
        3 => rng.u64(..) << 16 | [1, 2, 10][rng.usize(..3)],
        _ => rng.u64(..),
    };
    (0..PAGE_SIZE / 8).map(word).flat_map(u64::to_le_bytes).collect()
}

fn hostile_word() -> impl Strategy<Value = u64> {
    let near = |edge: u64| (0..64u64).prop_map(move |below| edge.wrapping_sub(below));
    prop_oneof![0..32u64, 0..1u64 << 14, near(4096), near(1 << 63), near(0), any::<u64>()]
}

proptest! {
    #![proptest_config(Config {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn hostile_memory_gives_bounded_harmless_lines_whenever_its_pages_arrive(
        all_words in proptest::collection::vec(proptest::array::uniform6(hostile_word()), 64),
        seed: u64,
        absent: u64,
    ) {
        let pages: Vec<_> = (0..8).map(|page| hostile_page(seed, page)).collect();
        let fetch = |capture: &mut Capture, absent: u64| {
            let mut reads = 0;
            capture.fetch(&mut |at, into| {
                reads += 1;
                assert!(at.0 < 1 << 63 && reads < 5000);
                let page = at.0 / PAGE_SIZE;
                let bytes = &pages[page as usize % 8][at.page_offset() as usize..];
                into.copy_from_slice(&bytes[..into.len()]);
                absent >> (page % 64) & 1 == 0
            })
        };
        let mut reused = Capture::default();
        for (mut way, mut words) in ways().zip(all_words.into_iter().cycle()) {
            if let Some((carrier, number)) = way.through {
                (way, words[0]) = (ways().find(|way| way.name == carrier).unwrap(), number.into());
            }
            let entry = Entry { address: VirtAddr(1), call: "", way };
            let mut fresh = Capture::default();
            fresh.begin(&entry, way.is_i386, words);
            prop_assert!(fetch(&mut fresh, 0));
            reused.begin(&entry, way.is_i386, words);
            let before = line(&reused);
            fetch(&mut reused, absent);
            let between = line(&reused);
            prop_assert!(fetch(&mut reused, 0));
            prop_assert_eq!(reused.arguments(), fresh.arguments());
            prop_assert!(![before, between, line(&reused)].concat().contains(char::is_control));
            prop_assert!(fresh.bytes() <= 2 * (MAX_LIST_BYTES + MAX_TEXT));
            for argument in fresh.arguments() {
                match argument.value {
                    Value::Text(text) => prop_assert!(text.as_bytes().len() <= MAX_TEXT),
                    Value::List(texts) => prop_assert!(texts.len() <= MAX_LIST_TEXTS),
                    Value::Symbol(symbol) => prop_assert!(symbol.is_ascii()),
                    _ => {}
                }
            }
        }
    }
}
