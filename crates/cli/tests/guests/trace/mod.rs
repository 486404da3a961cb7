//! `trace`, `watch --exact` and the library's breakpoints. The same scenes play on QEMU and on Xen.

mod calls;
mod hiding;
mod qemu;
mod refusals;
mod survival;
mod xen;
