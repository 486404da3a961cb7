//! `exoscope-ooh serve`: finds the listed guests, and gives each a thread.

mod lease;
mod protocol;
mod session;
mod throttle;

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use exoscope_sources::{OpenError, Vm, xen_host, xen_vms};

use self::session::Session;

/// How soon a guest's offer, its end and a signal to stop are noticed.
const TICK: Duration = Duration::from_secs(1);
const DRIVERS: [(&str, &str); 2] =
    [("/dev/xen/gntdev", "xen-gntdev"), ("/dev/xen/evtchn", "xen-evtchn")];

static IS_STOPPING: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// The name or UUID of each guest that may ask. It need not run yet
    #[arg(required = true, value_name = "GUEST")]
    guests: Vec<String>,
    /// How many requests a guest may make in a second. More are delayed
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    rate: u32,
    /// Switch off each guest's log first, if a program that died has left it on. This would ruin a
    /// migration that is under way
    #[arg(long)]
    reclaim: bool,
}

/// A guest on the operator's list.
struct Listed<'a> {
    word: &'a str,
    session: Option<(u16, JoinHandle<()>)>,
    /// Why it is not served, as that was last said.
    excuse: String,
    must_reclaim: bool,
}

pub fn run(args: &Args) -> Result<()> {
    check_host()?;
    let main = thread::current();
    ctrlc::set_handler(move || {
        IS_STOPPING.store(true, Ordering::SeqCst);
        main.unpark();
    })?;
    let listed =
        |word| Listed { word, session: None, excuse: String::new(), must_reclaim: args.reclaim };
    let mut list: Vec<_> = args.guests.iter().map(String::as_str).map(listed).collect();
    while !IS_STOPPING.load(Ordering::SeqCst) {
        list.iter_mut()
            .for_each(|guest| drop(guest.session.take_if(|(_, thread)| thread.is_finished())));
        if list.iter().any(|guest| guest.session.is_none()) {
            let running = xen_vms().map_err(explain);
            let mut served: HashMap<_, _> = list
                .iter()
                .filter_map(|guest| Some((guest.session.as_ref()?.0, guest.word)))
                .collect();
            for guest in list.iter_mut().filter(|guest| guest.session.is_none()) {
                let outcome = running.as_ref().map_err(|error| anyhow!("{error}"));
                let outcome =
                    outcome.and_then(|running| guest.serve(running, &mut served, args.rate));
                guest.explain(outcome.err().map(|error| error.to_string()).unwrap_or_default());
            }
        }
        thread::park_timeout(TICK);
    }
    list.into_iter().filter_map(|guest| guest.session).for_each(|(_, thread)| drop(thread.join()));
    Ok(())
}

impl<'a> Listed<'a> {
    fn serve(
        &mut self,
        running: &[Vm],
        served: &mut HashMap<u16, &'a str>,
        rate: u32,
    ) -> Result<()> {
        // An id is not taken, since it passes to another guest in time.
        let is_it = |vm: &&Vm| {
            vm.name == self.word
                || vm.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(self.word))
        };
        let ids = running.iter().filter(is_it).filter_map(|vm| vm.id.as_ref()?.parse().ok());
        let Some(id) = ids.max() else { bail!("no guest of this name or UUID runs") };
        if let Some(other) = served.get(&id) {
            bail!("it is served as {other:?}");
        }
        let Some(session) = Session::open(self.word, id, rate, self.must_reclaim)? else {
            bail!("it has not loaded the module ooh, or another service has its channel");
        };
        self.must_reclaim = false;
        self.session = Some((id, thread::Builder::new().spawn(move || session.run())?));
        served.insert(id, self.word);
        Ok(())
    }

    fn explain(&mut self, excuse: String) {
        if !excuse.is_empty() && excuse != self.excuse {
            say(self.word, &format!("waiting: {excuse}"));
        }
        self.excuse = excuse;
    }
}

fn check_host() -> Result<()> {
    let Some(host) = xen_host().filter(|host| host.is_dom0) else {
        bail!(
            "this machine is no dom0 of Xen\nhint: run the service on the host, and load the module ooh in the guest"
        );
    };
    host.problem.map_or(Ok(()), |problem| Err(explain(problem)))?;
    match DRIVERS.iter().find(|(device, _)| !std::path::Path::new(device).exists()) {
        Some((device, driver)) => bail!("there is no {device}\nhint: modprobe {driver}"),
        None => Ok(()),
    }
}

fn explain(OpenError { cause, hint, .. }: OpenError) -> anyhow::Error {
    anyhow!("{cause}; {hint}")
}

/// Nothing that a guest has written is ever printed.
fn say(guest: &str, news: &str) {
    let _ = writeln!(io::stderr(), "{}: {news}", guest.escape_debug());
}
