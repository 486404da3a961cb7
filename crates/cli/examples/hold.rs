//! Holds one breakpoint with a callback that only counts. The benchmark and the tests of
//! the library use it.
//!
//! `hold TARGET PID ADDRESS [METHOD [HIDING]]` prints its method and hiding, and then obeys lines.
//! With `kernel` for a pid, it takes a function's name for an address.
//!
//! - `count` prints the hits so far, and how many came after an allocation or a mapping.
//! - `drop` removes the breakpoint, and `panic` has the next hit panic.
//! - `end` detaches.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{env, io};

use anyhow::{Context, Result, bail};
use exoscope::{BreakpointOptions, Breakpoints, Hiding, Method, Site};

static HITS: AtomicU64 = AtomicU64::new(0);
static COSTLY_HITS: AtomicU64 = AtomicU64::new(0);
static PANICS: AtomicBool = AtomicBool::new(false);

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller vouches for both.
        unsafe { System.dealloc(start, layout) }
    }
}

fn main() -> Result<()> {
    let words: Vec<String> = env::args().skip(1).collect();
    let [target, pid, address, choices @ ..] = &words[..] else {
        bail!("usage: hold TARGET PID ADDRESS [METHOD [HIDING]]");
    };
    let is_chosen = |name: &str| choices.iter().any(|word| word == name);
    let mut options = BreakpointOptions::default();
    options.method = Method::ALL.iter().copied().find(|method| is_chosen(method.name()));
    options.hiding = Hiding::ALL.iter().copied().find(|hiding| is_chosen(hiding.name()));
    // Nothing that uses this depends on seeing the hits of several threads.
    options.force = true;
    let site = match pid.as_str() {
        "kernel" => Site::Function(address.clone()),
        pid => Site::Process {
            pid: pid.parse()?,
            address: u64::from_str_radix(address.trim_start_matches("0x"), 16)
                .context("the address")?,
        },
    };

    let guest = Breakpoints::attach(target, &options)?;
    let mut work = 0;
    let breakpoint = guest.set(site, move |_| {
        let before =
            std::mem::replace(&mut work, ALLOCATIONS.get() + exoscope_sources::pages_mapped());
        HITS.fetch_add(1, Relaxed);
        COSTLY_HITS.fetch_add((before != work).into(), Relaxed);
        assert!(!PANICS.load(Relaxed), "as was asked");
    })?;
    println!("{} {}", breakpoint.method(), breakpoint.hiding());
    let mut breakpoint = Some(breakpoint);
    for line in io::stdin().lines() {
        match line?.trim() {
            "drop" => drop(breakpoint.take()),
            "panic" => PANICS.store(true, Relaxed),
            "end" => break,
            _ => {}
        }
        println!("{} {}", HITS.load(Relaxed), COSTLY_HITS.load(Relaxed));
    }
    Ok(guest.detach()?)
}
