//! YARA rules, which YARA-X runs in this process.

use std::fs;
use std::path::{Path, PathBuf};

use yara_x::errors::CompileError;
use yara_x::{Compiler, ScanResults, SourceCode};

use super::{Engine, EngineError, Session};

/// The largest public collections are a fifth of this.
const MAX_FILE: u64 = 128 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// A guest could fill a file with matches, each of which takes memory.
pub(crate) const MAX_MATCHES: usize = 100_000;

/// YARA rules that have been compiled.
pub struct Rules(pub(crate) yara_x::Rules);

impl Rules {
    /// Compiles these files, and the `.yar` and `.yara` files in these folders.
    pub fn load(paths: &[PathBuf]) -> Result<Self, EngineError> {
        let mut compiler = Compiler::new();
        compiler.relaxed_re_syntax(true).switch_all_warnings(false);
        for path in paths {
            for file in files_at(path)? {
                add(&mut compiler, &file)?;
            }
        }
        let rules = compiler.build();
        if rules.iter().len() == 0 {
            let path = paths.first().map_or(Path::new(""), PathBuf::as_path);
            let hint = "give a file of YARA rules, or a folder of .yar files";
            return Err(EngineError::new(path, "there is no rule in it", hint));
        }
        Ok(Self(rules))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.iter().len()
    }
}

fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> EngineError {
    move |error| EngineError::new(path, error, "check the path, and who may read it")
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>, EngineError> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = fs::read_dir(path).map_err(unreadable(path))?;
    let files = entries.map(|entry| entry.map(|entry| entry.path()));
    let mut files: Vec<PathBuf> = files.collect::<Result<_, _>>().map_err(unreadable(path))?;
    files.retain(|file| {
        let extension = file.extension().unwrap_or_default();
        ["yar", "yara"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    });
    files.sort();
    Ok(files)
}

fn add(compiler: &mut Compiler<'_>, file: &Path) -> Result<(), EngineError> {
    let metadata = fs::metadata(file).map_err(unreadable(file))?;
    // A pipe could not be read again for a reload.
    if !metadata.is_file() || metadata.len() > MAX_FILE {
        let cause = format!("it is not a regular file of at most {} MiB", MAX_FILE >> 20);
        return Err(EngineError::new(file, cause, "give a file of YARA rules"));
    }
    let bytes = fs::read(file).map_err(unreadable(file))?;
    if bytes.contains(&0) {
        let cause = "it is not UTF-8 text";
        return Err(EngineError::new(file, cause, "give the rules' source, saved as UTF-8"));
    }
    // A comment would swallow every rule after it.
    if bytes.contains(&b'\r') && !bytes.contains(&b'\n') {
        return Err(EngineError::new(file, "its lines end in CR alone", "save it with LF or CRLF"));
    }
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    compiler.add_include_dir(file.parent().unwrap_or(file));
    let source = SourceCode::from(text).with_origin(file.to_string_lossy());
    compiler.add_source(source).map(drop).map_err(|error| explain(&error, file))
}

fn explain(error: &CompileError, file: &Path) -> EngineError {
    let hint = "mend the rule; YARA-X is a little stricter than YARA";
    let Some(label) = error.labels().next() else {
        return EngineError::new(file, error.title(), hint);
    };
    // A label tells its line in no other way.
    let line = &serde_json::json!(label)["line"];
    let cause = format!("line {line}: {}: {}", error.title(), label.text());
    EngineError::new(label.origin().map_or(file, Path::new), cause, hint)
}

impl Engine for Rules {
    fn session(&self) -> Session<'_> {
        let mut scanner = yara_x::Scanner::new(&self.0);
        scanner.fast_scan(true).max_matches_per_pattern(MAX_MATCHES);
        Box::new(move |bytes, timeout| {
            let results = scanner.set_timeout(timeout).scan(bytes);
            let results = results.map_err(|error| format!("YARA-X failed: {error}"))?;
            if bytes.len() >= MAX_MATCHES {
                ensure_complete(&results)?;
            }
            Ok(results.matching_rules().map(|rule| rule.identifier().into()).collect())
        })
    }
}

/// Fails if nothing matches, but a match that was not kept might have changed that.
pub(crate) fn ensure_complete(results: &ScanResults<'_, '_>) -> Result<(), String> {
    if results.matching_rules().len() > 0 {
        return Ok(());
    }
    let mut rules = (results.non_matching_rules().include_private(true))
        .chain(results.matching_rules().include_private(true));
    let is_cut = |rule: &yara_x::Rule<'_, '_>| {
        rule.patterns().include_private(true).any(|pattern| pattern.matches().len() >= MAX_MATCHES)
    };
    match rules.find(is_cut) {
        Some(rule) => Err(format!(
            "a pattern of the rule {} has {MAX_MATCHES} matches or more",
            rule.identifier()
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_flood_of_matches_does_not_make_a_file_clean() {
        let source = r#"rule last { strings: $a = "MARK" private condition: $a at filesize - 4 }"#;
        let rules = Rules(yara_x::compile(source).unwrap());
        let scan =
            |count| rules.session()("MARK".repeat(count).as_bytes(), Duration::from_secs(600));
        assert_eq!(scan(MAX_MATCHES - 1), Ok(vec!["last".into()]));
        assert!(scan(MAX_MATCHES + 1).unwrap_err().contains("rule last"));
    }
}
