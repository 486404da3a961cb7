use std::fmt;

/// How far a socket is through its life. Every protocol borrows TCP's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SocketState {
    /// It is connected.
    Established,
    /// It has asked for a connection.
    SynSent,
    /// It has answered such a request.
    SynReceived,
    /// It has closed, and the other end has not yet said that it knows.
    FinWait1,
    /// It has closed, and the other end has not.
    FinWait2,
    /// Both have closed, and it waits for stray packets.
    TimeWait,
    /// It has no peer, which is how a socket for datagrams listens.
    Unconnected,
    /// The other end has closed, and it has not.
    CloseWait,
    /// It has closed second.
    LastAck,
    /// It accepts connections.
    Listen,
    /// Both have closed at once.
    Closing,
}

impl SocketState {
    /// From the kernel's number, which is ABI.
    pub(super) fn new(number: u64) -> Self {
        match number {
            1 => Self::Established,
            2 => Self::SynSent,
            3 | 12 => Self::SynReceived,
            4 => Self::FinWait1,
            5 => Self::FinWait2,
            6 => Self::TimeWait,
            8 => Self::CloseWait,
            9 => Self::LastAck,
            10 => Self::Listen,
            11 => Self::Closing,
            _ => Self::Unconnected,
        }
    }
}

impl fmt::Display for SocketState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Established => "ESTABLISHED",
            Self::SynSent => "SYN_SENT",
            Self::SynReceived => "SYN_RECV",
            Self::FinWait1 => "FIN_WAIT1",
            Self::FinWait2 => "FIN_WAIT2",
            Self::TimeWait => "TIME_WAIT",
            Self::Unconnected => "UNCONNECTED",
            Self::CloseWait => "CLOSE_WAIT",
            Self::LastAck => "LAST_ACK",
            Self::Listen => "LISTEN",
            Self::Closing => "CLOSING",
        })
    }
}
