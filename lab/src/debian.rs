//! Fetches packages of any Debian suite, with apt's own signature checks, and installs none.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow};
use regex_lite::Regex;
use tempfile::TempDir;

use crate::host::{output, script};
use crate::{Architecture, cache};

const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";

/// The one suite that every supported host's keyring can verify.
pub(crate) const BASE_SUITE: &str = "bookworm";

/// A private apt state, with the current package list of one suite.
pub(crate) struct Suite {
    state: TempDir,
    /// Its line for apt's list of sources.
    pub(crate) source: String,
}

impl Suite {
    /// Takes the suite from the first mirror that has it, since old ones move to Debian's archive.
    pub(crate) fn open(name: &str) -> Result<Self> {
        Self::open_for(name, Architecture::Amd64)
    }

    pub(crate) fn open_for(name: &str, architecture: Architecture) -> Result<Self> {
        let mut outcome = Err(anyhow!("EXOSCOPE_LAB_MIRROR is empty"));
        for mirror in mirror()?.split_whitespace() {
            outcome = outcome.or_else(|_| Self::open_at(name, architecture.name(), mirror));
        }
        outcome
    }

    fn open_at(name: &str, machine: &str, mirror: &str) -> Result<Self> {
        let state = tempfile::tempdir_in(cache::root()?)?;
        let dir = state.path();
        for folder in ["lists/partial", "archives/partial", "none"] {
            fs::create_dir_all(dir.join(folder))?;
        }
        let keyring = keyring(name)?;
        let source =
            format!("deb [arch={machine} signed-by={}] {mirror} {name} main", keyring.display());
        // Backports hold only what differs from their release.
        let release = name.strip_suffix("-backports").map(|release| source.replace(name, release));
        fs::write(dir.join("sources.list"), format!("{source}\n{}", release.unwrap_or_default()))?;
        fs::write(dir.join("status"), "")?;
        // The host's settings are kept for its proxy, but not its hooks, which need root.
        let settings = format!(
            r#"Dir::State "{0}"; Dir::State::status "{0}/status"; Dir::Cache "{0}";
            Dir::Etc::SourceList "{0}/sources.list"; Dir::Etc::SourceParts "{0}/none";
            Dir::Etc::PreferencesParts "{0}/none"; Acquire::Languages "none"; Acquire::Retries "3";
            APT::Sandbox::User "root"; APT::Update::Error-Mode "any"; APT::Default-Release "{name}";
            APT::Architecture "{machine}";
            #clear APT::Update::Pre-Invoke;
            #clear APT::Update::Post-Invoke;
            #clear APT::Update::Post-Invoke-Success;
            #clear Acquire::IndexTargets::deb::DEP-11;
            #clear Acquire::IndexTargets::deb::Contents-deb;
            "#,
            dir.display()
        );
        fs::write(dir.join("apt.conf"), settings)?;
        let suite = Self { state, source };
        output(suite.apt("apt-get").args(["-qq", "update"])).with_context(|| {
            format!("cannot fetch Debian {name} from {mirror}; EXOSCOPE_LAB_MIRROR can list others")
        })?;
        Ok(suite)
    }

    /// The package with the highest numbers in its name, since point releases replace names.
    pub(crate) fn newest(&self, pattern: &str) -> Result<String> {
        let pattern = Regex::new(pattern)?;
        let numbers = |name: &&str| -> Vec<u64> {
            name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
        };
        let names = output(self.apt("apt-cache").arg("pkgnames"))?;
        let newest = names.lines().filter(|name| pattern.is_match(name)).max_by_key(numbers);
        Ok(newest.with_context(|| format!("the mirror has no package like {pattern}"))?.to_owned())
    }

    pub(crate) fn dependencies(&self, packages: &[String]) -> Result<Vec<String>> {
        let text = output(self.apt("apt-cache").arg("depends").args(packages))?;
        Ok(text
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: "))
            .map(Into::into)
            .collect())
    }

    /// Unpacks whole packages, with every library package that they need.
    pub(crate) fn unpack_with_libraries(&self, packages: &[&str], into: &Path) -> Result<()> {
        let mut wanted: Vec<String> = packages.iter().map(|&name| name.into()).collect();
        let mut asked = 0;
        while asked < wanted.len() {
            let names = self.dependencies(&wanted[asked..])?;
            asked = wanted.len();
            for name in names {
                if (name.starts_with("lib") || name.starts_with("zlib")) && !wanted.contains(&name)
                {
                    wanted.push(name);
                }
            }
        }
        let download = tempfile::tempdir_in(self.state.path())?;
        output(self.apt("apt-get").args(["-qq", "download"]).args(wanted).current_dir(&download))?;
        let mut untar = script(r#"for package in ./*.deb; do dpkg-deb -x "$package" "$1"; done"#);
        output(untar.arg(into).current_dir(&download))?;
        Ok(())
    }

    /// Unpacks the package's files that match one of the shell patterns.
    pub(crate) fn unpack(&self, package: &str, patterns: &[&str], into: &Path) -> Result<()> {
        let download = tempfile::tempdir_in(self.state.path())?;
        output(self.apt("apt-get").args(["-qq", "download", package]).current_dir(&download))?;
        let mut untar =
            script(r#"dpkg-deb --fsys-tarfile ./*.deb | tar -x -C "$1" --wildcards "${@:2}""#);
        output(untar.arg(into).args(patterns).current_dir(&download))?;
        Ok(())
    }

    /// Unpacks one file of a package that is too large to be worth unpacking to its end.
    pub(crate) fn unpack_one(&self, package: &str, pattern: &str, to: &Path) -> Result<()> {
        let download = tempfile::tempdir_in(self.state.path())?;
        output(self.apt("apt-get").args(["-qq", "download", package]).current_dir(&download))?;
        let mut untar = script(
            r#"tar -xO --wildcards --occurrence=1 "$1" >"$2" < <(dpkg-deb --fsys-tarfile ./*.deb 2>/dev/null)"#,
        );
        output(untar.arg(pattern).arg(to).current_dir(&download)).map(drop)
    }

    /// Unpacks a source package as its makers released it, without Debian's patches.
    pub(crate) fn unpack_source(self, package: &str, into: &Path) -> Result<()> {
        fs::write(
            self.state.path().join("sources.list"),
            self.source.replacen("deb", "deb-src", 1),
        )?;
        output(self.apt("apt-get").args(["-qq", "update"]))?;
        let download = tempfile::tempdir_in(self.state.path())?;
        let fetch = ["-qq", "source", "--download-only", "--tar-only", package];
        output(self.apt("apt-get").args(fetch).current_dir(&download))?;
        let mut untar = script(r#"tar -xf ./*.orig.tar.* -C "$1" --strip-components=1"#);
        output(untar.arg(into).current_dir(&download)).map(drop)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-c").arg(self.state.path().join("apt.conf")).env("LC_ALL", "C");
        command
    }
}

/// The command that runs a program among unpacked packages, with their loader and libraries.
pub(crate) fn unpacked_program(root: &Path, program: &str) -> Result<Command> {
    let libraries = ["lib", "usr/lib"].map(|folder| root.join(folder).join("x86_64-linux-gnu"));
    let mut loaders = libraries.iter().map(|folder| folder.join("ld-linux-x86-64.so.2"));
    let mut command = Command::new(loaders.find(|path| path.exists()).context("no loader")?);
    command.arg("--library-path").arg(env::join_paths(&libraries)?);
    command.arg(root.join(program));
    Ok(command)
}

/// An older host's keyring lacks the keys of newer suites, which the base suite's package has.
fn keyring(suite: &str) -> Result<PathBuf> {
    if suite == BASE_SUITE {
        return Ok(Path::new("/").join(KEYRING));
    }
    let unpack =
        |into: &Path| Suite::open(BASE_SUITE)?.unpack("debian-archive-keyring", &["./usr/*"], into);
    Ok(cache::folder("keyring", unpack)?.join(KEYRING))
}

fn mirror() -> Result<String> {
    if let Ok(mirror) = env::var("EXOSCOPE_LAB_MIRROR") {
        return Ok(mirror);
    }
    let own = output(Command::new("apt-get").args([
        "indextargets",
        "--format=$(REPO_URI)",
        "Label: Debian",
        "Identifier: Packages",
    ]))?;
    let debootstrap = || {
        let text = fs::read_to_string("/usr/sbin/debootstrap").ok()?;
        let default = text.lines().find_map(|line| line.strip_prefix("DEF_MIRROR="))?;
        Some(default.trim_matches('"').to_owned())
    };
    own.lines().next().map(str::to_owned).or_else(debootstrap).context(
        "apt knows no Debian mirror; run `apt-get update`, or set EXOSCOPE_LAB_MIRROR to one",
    )
}
