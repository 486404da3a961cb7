use exoscope_linux::{GuestText, Mechanism};

/// Code that somebody has asked one of the kernel's tracing mechanisms to run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Hook {
    /// How it is attached.
    pub mechanism: Mechanism,
    /// The function or tracepoint that it hooks, or how many it does if they are many.
    pub site: GuestText,
    /// Whose code it runs: `kernel`, `module NAME`, `BPF program ID`, or `unknown`.
    pub owner: GuestText,
    /// The name of that code.
    pub handler: GuestText,
    /// Whether it can replace what it hooks or change its outcome, and does not only observe.
    pub redirects: bool,
    /// What tells its owner from any other, in every boot.
    pub identity: GuestText,
}
