//! exoscope behind LibVMI's C interface. The headers document each function.
//!
//! Every pointer may be null. One that is not must be valid, as its declaration has it, and that
//! is what each `unsafe` here rests on.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod access;
mod caches;
mod events;
mod facts;
mod failure;
mod handles;
mod init;
mod instance;
mod pointers;
mod read;
mod registers;
mod translate;
mod unsupported;
mod write;
