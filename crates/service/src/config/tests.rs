use std::path::Path;
use std::time::Duration;

use exoscope::CheckName;
use proptest::prelude::*;

use super::{Config, Names};

const SHIPPED: &str = include_str!("../../../../packaging/exoscope.toml");

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("/etc/exoscope"))
}

fn names(name: &str, ids: &[&str]) -> Names {
    Names { name: name.into(), ids: ids.iter().map(|&id| id.into()).collect() }
}

#[test]
fn each_mistake_is_named_with_its_line() {
    for (text, expected) in [
        ("\nbudgit = \"5%\"", "line 2: unknown key `budgit`; did you mean `budget`?"),
        ("Budget = \"5%\"", "line 1: unknown key `Budget`; did you mean `budget`?"),
        ("budget = 5", "line 1: expected text, in quotes"),
        ("budget = \"5\"", "line 1: give a share of one core"),
        ("[history]\nzzz = 1", "line 2: unknown key `zzz`; the choices here are keep, size"),
        ("[[guest]]", "line 1: unknown key `guest`; did you mean `guests`?"),
        ("[guests]\nwatch = false", "line 1: this section takes two brackets on each side"),
        (
            "[[guests]]\n\nskip = [\"kernel-txt\"]",
            "line 3: unknown check `kernel-txt`; did you mean `kernel-text`?",
        ),
        ("[[guests]]\ndelay.idt = \"5ms\"", "line 2: give a delay from 1s to 24h"),
        (
            "\n[[guests]]\nallow = [\"idt 3\"]",
            "line 2: entry 1 of `allow`: no healthy guest has what idt finds",
        ),
        ("[[guests]]\nallow_files = [\"none\"]", "line 1: /etc/exoscope/none: No such file"),
        ("[[sink.sylog]]", "line 1: unknown key `sylog`; did you mean `syslog`?"),
        ("[[sink.jsonl]]", "line 1: this section lacks `path`"),
        (
            "[[sink.jsonl]]\npath = \"a\"\n[[sink.jsonl]]\npath = \"b\"",
            "line 3: two sinks are called `jsonl`",
        ),
        ("[[response]]\nseverity = \"High\"", "line 2: unknown value `High`; did you mean `high`?"),
        ("[[response]]\nseverity = \"high\"", "line 1: this response does nothing"),
        (
            "[[response]]\nseverity = \"high\"\nrun = [\"/bin/cat -n\"]",
            "line 1: `run` must start with",
        ),
        ("version = 2", "it is of version 2"),
        ("user = \"root\"", "line 1: workers cannot run as root"),
        ("[history]\nkeep = \"0\"", "line 2: give 1h or more"),
        ("[history]\nkeep = \"6M\"", "line 2: give 1h or more"),
        ("[history]\nsize = \"1K\"", "line 2: give 1M or more"),
        ("[[response]]\ntimeout = \"0\"", "line 2: give a time above 0"),
        ("[[guests]]\nonly = [\"idt\"]\nskip = [\"idt\"]", "line 1: `skip` leaves none"),
        ("[[sink.webhook]]\nurl = \"http://h/\"\nca = \"none\"", "line 1: `ca` needs a `url`"),
        (
            "[[sink.nats]]\nservers = [\"h\"]\ncertificate = \"/dev/null\"\nkey = \"/dev/null\"",
            "line 1: the file that `certificate` names holds no",
        ),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.starts_with(expected), "{text}: {error}");
    }
}

#[test]
fn no_message_quotes_a_secret() {
    for text in [
        "[[sink.webhook]]\nurl = \"https://h/hunter2",
        "[[sink.webhook]]\nurl = \"ftp://h/hunter2\"",
        "[[sink.webhook]]\nurl = \"https://h/a hunter2\"",
        "[[sink.webhook]]\nurl = https://h/hunter2",
        "[[sink.webhook]]\nurl = \"https://h/\"\nheaders = \"Bearer hunter2\"",
        "[[sink.webhook]]\nurl = \"https://h/\"\nheaders.A = \"hunter2\\n\"",
        "[[sink.webhook]]\nurl = \"https://h/\"\nheaders.\"A: hunter2\" = \"\"",
        "[[sink.nats]]\nservers = \"nats://a:hunter2@h\"",
        "[[sink.nats]]\nservers = [\"ftp://a:hunter2@h\"]",
        "[[sink.nats]]\nservers = [\"h\"]\ntokken = \"hunter2\"",
        "[[sink.nats]]\nservers = [\"h\"]\ntoken = 4444444",
        "[[sink.nats]]\nservers = [\"h\"]\ncredentials = \"hunter2\"",
    ] {
        let error = parse(text).unwrap_err();
        assert!(
            error.starts_with("line ") && !error.contains("hunter2") && !error.contains("4444"),
            "{error}"
        );
    }
    let config = parse("[[sink.nats]]\nservers = [\"h\"]\ntoken = \"hunter2\"").unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn later_sections_override_earlier_ones_and_allow_lists_add_up() {
    let text = r#"
        [[guests]]
        allow = ["preload /a.so"]
        delay = { default = "1m", idt = "5s" }
        [[guests]]
        match = ["web-?", "104"]
        allow = ["preload /b.so"]
        only = ["idt", "Kernel-Text", "hidden-process"]
        delay.idt = "3s"
        [[guests]]
        match = "web-9"
        watch = false
    "#;
    let config = parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let (web, seconds) = (config.settings(&names("db", &["104"])).unwrap(), Duration::from_secs);
    let expected = [
        (CheckName::HiddenProcess, seconds(2)),
        (CheckName::Idt, seconds(3)),
        (CheckName::KernelText, seconds(60)),
    ];
    assert_eq!(Vec::from_iter(web.delays()), expected);
    assert_eq!(web.check_options().unwrap().allow, "preload /a.so\npreload /b.so".parse().unwrap());
    assert_eq!(
        config.settings(&names("web-10", &[])).unwrap().delays().count(),
        CheckName::ALL.len()
    );
    assert_eq!(config.settings(&names("web-9", &[])), None);
}

#[test]
fn a_uuid_matches_only_whole_and_in_any_case() {
    let uuid = "db3e1c52-0000-4000-8000-00000000000a";
    let is_watched = |pattern: &str| {
        let config = parse(&format!("[[guests]]\nmatch = '{pattern}'\nwatch = false")).unwrap();
        config.settings(&names("web", &[uuid, "11"])).is_some()
    };
    assert_eq!(
        ["db*", "*1", &uuid.to_uppercase(), "11"].map(is_watched),
        [true, true, false, false]
    );
}

#[test]
fn allow_lists_that_no_worker_could_be_given_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("list"), "#".repeat(9 << 20)).unwrap();
    let parse =
        |count| Config::parse(&"[[guests]]\nallow_files = ['list']\n".repeat(count), folder.path());
    assert!(parse(1).is_ok());
    assert!(parse(2).unwrap_err().starts_with("line 3: the allow-lists together exceed"));
}

/// The examples name files that only a real host has.
#[test]
fn the_shipped_file_loads_and_so_do_its_examples() {
    assert_eq!(parse(SHIPPED).unwrap().sinks.len(), 1);
    let is_file = |line: &str| {
        ["/etc/", "/usr/", "/boot/", "user = \"exo"].iter().any(|mark| line.contains(mark))
    };
    let lines = SHIPPED.lines().filter(|line| !line.starts_with("# ") && !is_file(line));
    let text = Vec::from_iter(lines.map(|line| line.trim_start_matches('#'))).join("\n");
    let all = parse(&text).unwrap();
    assert_eq!((all.sinks.len(), all.response_count()), (4, 1));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_file_gives_an_answer_and_no_panic(at in 0..SHIPPED.len(), cut in 0..40_usize, noise: String) {
        let (start, end) = (SHIPPED.floor_char_boundary(at), SHIPPED.floor_char_boundary(at + cut));
        let text = format!("{}\n{noise}{}", &SHIPPED[..start], &SHIPPED[end..]);
        prop_assert_ne!(parse(&text).err(), Some(String::new()));
    }
}
