//! QEMU's command line, which any user of the host can forge.

use serde_json::Value;

/// Nothing has more RAM, and sums of such sizes cannot overflow.
const MAX_SIZE: f64 = (1_u64 << 46) as f64;

/// The options of one QEMU.
pub(crate) struct CommandLine {
    arguments: Vec<String>,
}

/// The value of one option: `key=value` pairs, the first of which may leave its key out.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Properties(Vec<(String, String)>);

impl CommandLine {
    pub fn new(arguments: Vec<String>) -> Self {
        Self { arguments }
    }

    /// The program's name, without its folder.
    pub fn program(&self) -> &str {
        self.arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    /// The value of each use of an option, under any of its names.
    pub fn values<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let is_option = |word: &str| {
            word.strip_prefix('-')
                .is_some_and(|name| names.contains(&name.strip_prefix('-').unwrap_or(name)))
        };
        self.arguments
            .windows(2)
            .filter(move |pair| is_option(&pair[0]))
            .map(|pair| pair[1].as_str())
    }

    /// The properties of each use of an option, where `implied` is the key that may be left out.
    pub fn each<'a>(
        &'a self,
        names: &'a [&str],
        implied: &'a str,
    ) -> impl Iterator<Item = Properties> {
        self.values(names).map(move |value| Properties::parse(value, implied))
    }

    /// The properties of all uses together, for an option that QEMU merges.
    pub fn merged(&self, names: &[&str], implied: &str) -> Properties {
        Properties(self.each(names, implied).flat_map(|properties| properties.0).collect())
    }
}

impl Properties {
    pub fn parse(text: &str, implied: &str) -> Self {
        // libvirt passes objects and devices as JSON.
        if let Ok(Value::Object(members)) = serde_json::from_str(text) {
            let plain =
                |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            return Self(members.into_iter().map(|(key, value)| (key, plain(value))).collect());
        }
        // A doubled comma is a comma. No argument can hold the NUL that stands in for it.
        let text = text.replace(",,", "\0");
        let pair = |(index, part): (usize, &str)| {
            let (key, value) = part.split_once('=').unwrap_or(if index == 0 {
                (implied, part)
            } else {
                (part, "on")
            });
            (key.replace('_', "-"), value.replace('\0', ","))
        };
        Self(text.split(',').enumerate().map(pair).collect())
    }

    /// The last value given for a key.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// A size in bytes, such as `1.5G`. A bare number counts in `unit`s.
    pub fn size(&self, key: &str, unit: u64) -> Option<u64> {
        let text = self.get(key)?.to_ascii_lowercase();
        let bytes = if let Some(digits) = text.strip_prefix("0x") {
            u64::from_str_radix(digits, 16).ok()? as f64 * unit as f64
        } else {
            let power = text.chars().last().and_then(|suffix| "bkmgt".find(suffix));
            let number = if power.is_some() { &text[..text.len() - 1] } else { &text };
            number.parse::<f64>().ok()? * power.map_or(unit, |power| 1 << (10 * power)) as f64
        };
        (1.0..=MAX_SIZE).contains(&bytes).then_some(bytes as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_read_in_each_of_qemus_spellings() {
        let size = |text| Properties::parse(text, "size").size("size", 1 << 20);
        for text in ["1536", "1536M", "1.5g", "size=1572864k,slots=2", "size=1610612736B", "0x600"]
        {
            assert_eq!(size(text), Some(1536 << 20), "{text}");
        }
        for text in ["", "G", "-1", "nan", "1e30", "é"] {
            assert_eq!(size(text), None, "{text}");
        }
        assert_eq!(Properties::parse(r#"{"size":4096}"#, "").size("size", 1), Some(4096));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_name_survives_quoting(name in "[^\0]+", dashes in "-{1,2}") {
            let value = format!("guest={},debug-threads=on", name.replace(',', ",,"));
            let command_line = CommandLine::new(vec!["qemu".into(), format!("{dashes}name"), value]);
            let properties = command_line.merged(&["name"], "guest");
            prop_assert_eq!(properties.get("guest"), Some(name.as_str()));
        }
    }
}
