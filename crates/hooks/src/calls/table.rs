//! The system calls and their arguments, from `table.txt`.

use std::sync::LazyLock;

use exoscope_linux::Calls;

use super::constants::Set;

pub(super) static CALLS: LazyLock<Vec<Call>> = LazyLock::new(parse);

/// A job that the kernel does, under its x86-64 name if it has one.
#[derive(Debug)]
pub(super) struct Call {
    pub name: &'static str,
    pub groups: Vec<&'static str>,
    /// That of x86-64 comes first.
    pub ways: Vec<Way>,
}

/// One way to make a call.
#[derive(Debug)]
pub(super) struct Way {
    /// Its place in [`CALLS`].
    pub call: usize,
    /// What its own architecture calls it.
    pub name: &'static str,
    pub is_i386: bool,
    /// The functions that start it, in one kernel or another.
    pub symbols: Vec<String>,
    /// The call through which it is made, and its number there.
    pub through: Option<(&'static str, u32)>,
    /// Whether the arguments are 32-bit words in memory.
    pub has_block: bool,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    /// Which of the six words holds it.
    pub place: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Int,
    Unsigned,
    Long,
    Size,
    /// A 64-bit number in two words, the lower half first.
    Split,
    /// An offset that is counted in pages.
    Pages,
    Id16,
    Id,
    Hex,
    LongHex,
    Mode,
    Directory,
    Named(&'static Set),
    Pointer,
    Text,
    /// A text whose length is the next argument.
    Counted,
    List,
    /// Its length is the next argument.
    SocketAddress,
    MessageHeader,
    OpenHow,
    CloneArguments,
    /// A text for some options, like the next.
    PrctlArgument,
    FsconfigValue,
}

impl Kind {
    fn parse(word: &str) -> Self {
        match word {
            "int" => Self::Int,
            "uint" => Self::Unsigned,
            "long" => Self::Long,
            "size" => Self::Size,
            "split" => Self::Split,
            "pages" => Self::Pages,
            "id16" => Self::Id16,
            "id" => Self::Id,
            "hex" => Self::Hex,
            "longhex" => Self::LongHex,
            "mode" => Self::Mode,
            "dirfd" => Self::Directory,
            "ptr" => Self::Pointer,
            "text" => Self::Text,
            "counted" => Self::Counted,
            "list" => Self::List,
            "sockaddr" => Self::SocketAddress,
            "msghdr" => Self::MessageHeader,
            "open_how" => Self::OpenHow,
            "clone_args" => Self::CloneArguments,
            "prctl_arg" => Self::PrctlArgument,
            "fsconfig_value" => Self::FsconfigValue,
            _ => Self::Named(Set::named(word)),
        }
    }
}

impl Way {
    /// The ways that go through this one, by number. Only `socketcall` and `ipc` have any.
    pub fn sub_calls(&self) -> impl Iterator<Item = (u32, &'static Self)> {
        static ALL: LazyLock<Vec<&Way>> = LazyLock::new(|| {
            CALLS.iter().flat_map(|call| &call.ways).filter(|way| way.through.is_some()).collect()
        });
        ALL.iter().filter_map(|&way| {
            way.through.filter(|(name, _)| *name == self.name).map(|(_, number)| (number, way))
        })
    }
}

fn parameters(words: &[&'static str]) -> Vec<Parameter> {
    let (mut parameters, mut place) = (Vec::new(), 0);
    for word in words {
        let (name, kind) = word.split_once(':').unwrap_or((word, "int"));
        if name != "_" {
            parameters.push(Parameter { name, kind: Kind::parse(kind), place });
        }
        place += if kind == "split" { 2 } else { 1 };
    }
    parameters
}

fn parse() -> Vec<Call> {
    let native: Vec<_> = (0..1024).filter_map(|number| Calls::X86_64.name(number)).collect();
    let lines = include_str!("table.txt").lines();
    let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).peekable();
    let mut calls = Vec::new();
    while let Some(line) = lines.next() {
        let (groups, words): (Vec<_>, Vec<_>) =
            line.split(' ').partition(|word| word.starts_with('%'));
        let (name, usual) = (words[0], parameters(&words[1..]));
        let way = |is_i386, symbols| Way {
            call: calls.len(),
            name,
            is_i386,
            symbols,
            through: None,
            has_block: false,
            parameters: usual.clone(),
        };
        let mut ways = Vec::new();
        if native.contains(&name) {
            let symbol = Calls::X86_64.stem(name).map(|function| format!("__x64_sys_{function}"));
            ways.push(way(false, symbol.into_iter().collect()));
        }
        if !lines.peek().is_some_and(|line| line.starts_with(' ')) {
            ways.push(way(true, vec![format!("__ia32_sys_{name}")]));
        }
        while let Some(line) = lines.next_if(|line| line.starts_with(' ')) {
            ways.extend(i386_way(line, way(true, Vec::new())));
        }
        calls.push(Call { name, groups: groups.iter().map(|group| &group[1..]).collect(), ways });
    }
    calls
}

/// Changes the usual way as an indented line says, unless that says `none`.
fn i386_way(line: &'static str, mut way: Way) -> Option<Way> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [name, functions, rest @ ..] = &words[..] else { return None };
    way.name = name;
    match functions.split_once('/') {
        Some((call, number)) => {
            way.through = Some((call, number.parse().expect("a built-in number")))
        }
        None => way.symbols = functions.split(',').map(|name| format!("__ia32_{name}")).collect(),
    }
    way.has_block = rest.first() == Some(&"*");
    let own = &rest[way.has_block.into()..];
    if !own.is_empty() {
        way.parameters = parameters(own);
    }
    Some(way)
}
