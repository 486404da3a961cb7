//! The command and the library against real guests, with each guest's own answers as the oracle.

mod bad_input;
mod bed;
mod checks;
mod debian;
mod decoys;
mod dmesg;
mod dom0;
mod dump;
mod guard;
mod host;
mod hostile;
mod kernel;
mod listings;
mod oracle;
mod overhead;
mod reboots;
mod scan;
mod sources;
mod storm;
mod support;
mod torn;
mod trace;
mod user;
mod volatility;
mod watch;
mod xentrace;
