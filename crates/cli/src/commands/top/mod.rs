//! A live view of a host or a fleet.

mod model;
mod view;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use exoscope_service::config::{Budget, Config};
use exoscope_service::status::{GuestDetail, HostStatus};
use exoscope_service::{Line, Service};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use serde_json::json;

use self::model::{GuestId, Model};
use super::config::ConfigArg;
use crate::failure::{Failure, Status};
use crate::output::{Format, json};
use crate::stop::{self, STOP};

const REFRESH: Duration = Duration::from_secs(1);
/// Each host answers each round, so a large fleet is asked less often.
const PER_HOST: Duration = Duration::from_millis(5);
const BETWEEN_FRAMES: Duration = Duration::from_millis(100);
const PAGE: isize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Only the guests whose name, or whose host's name, matches this; it may have * and ?
    #[arg(default_value = "*", hide_default_value = true)]
    pattern: String,

    /// Show every host that uses the configuration's NATS
    #[arg(long)]
    fleet: bool,

    #[command(flatten)]
    config: ConfigArg,
}

enum Update {
    Hosts(Result<Vec<HostStatus>, String>),
    Detail(GuestId, GuestDetail),
}

pub fn run(args: &Args, format: Format) -> Result<Status, Failure> {
    let config = args.config.load_or_default()?;
    let line = if args.fleet { Some(Line::fleet(&config)?) } else { Line::local(&config)? };
    let mut model = Model::new(&args.pattern, line.is_none());
    if format == Format::Json {
        let line = line.ok_or_else(|| {
            Failure::new("no service runs on this host", "start it, or try `exoscope vms`")
        })?;
        model.take_hosts(line.hosts()?);
        json::print(
            model
                .guests()
                .map(|(host, guest)| json::merge(json!({"host": host.status.host}), json!(guest))),
        )?;
        return Ok(Status::Success);
    }
    if !io::stdout().is_terminal() {
        return Err(Failure::new(
            "top needs a terminal",
            "--json prints a row for each guest, once",
        ));
    }
    stop::on_signal()?;
    let line = line.map_or_else(|| watch_here(config), Ok)?;
    let ((choose, choices), (tell, updates)) = (mpsc::channel(), mpsc::channel());
    thread::spawn(move || ask(&line, &choices, &tell));
    let shown = ratatui::try_init()
        .and_then(|mut terminal| show(&mut terminal, &mut model, &choose, &updates));
    ratatui::try_restore().and(shown)?;
    Ok(Status::Success)
}

/// With no service to ask, it is one for as long as it runs. The workers end with it.
fn watch_here(config: Config) -> Result<Line, Failure> {
    let config = config.only_watching(Budget(Some(0.2)));
    let mut service = Service::start(config, Vec::new(), Box::new(|_, _| {}))?;
    let line = service.line();
    service.tick();
    thread::spawn(move || {
        while !STOP.wait(Service::TICK) {
            service.tick();
        }
    });
    Ok(line)
}

/// Answers may be slow, and keys must not wait for them.
fn ask(line: &Line, choices: &Receiver<GuestId>, tell: &Sender<Update>) -> Option<()> {
    let (mut chosen, mut next_round) = (None::<GuestId>, Instant::now());
    loop {
        if Instant::now() >= next_round {
            let hosts = line.hosts().map_err(|error| error.message);
            next_round =
                Instant::now() + REFRESH.max(PER_HOST * hosts.as_ref().map_or(0, Vec::len) as u32);
            tell.send(Update::Hosts(hosts)).ok()?;
        }
        chosen = choices.try_iter().last().or(chosen);
        if let Some(id) = &chosen {
            tell.send(Update::Detail(
                id.clone(),
                line.detail(&id.host, &id.key).unwrap_or_default(),
            ))
            .ok()?;
        }
        match choices.recv_timeout(REFRESH) {
            Ok(id) => chosen = Some(id),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
}

fn show(
    terminal: &mut DefaultTerminal,
    model: &mut Model,
    choose: &Sender<GuestId>,
    updates: &Receiver<Update>,
) -> io::Result<()> {
    let (mut asked, mut is_stale) = (None, true);
    while !STOP.wait(Duration::ZERO) {
        for update in updates.try_iter() {
            is_stale = true;
            match update {
                Update::Hosts(Ok(hosts)) => model.take_hosts(hosts),
                Update::Hosts(Err(problem)) => model.take_problem(problem),
                Update::Detail(id, detail) => model.take_detail(&id, detail),
            }
        }
        if asked != model.chosen {
            asked = model.chosen.clone();
            asked.iter().for_each(|id| drop(choose.send(id.clone())));
        }
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| view::draw(frame, model))?;
        }
        if !event::poll(BETWEEN_FRAMES)? {
            continue;
        }
        is_stale = true;
        let Some(key) = event::read()?.as_key_press_event() else { continue };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => break,
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
            KeyCode::Down | KeyCode::Char('j') => model.step(1),
            KeyCode::Up | KeyCode::Char('k') => model.step(-1),
            KeyCode::PageDown => model.step(PAGE),
            KeyCode::PageUp => model.step(-PAGE),
            KeyCode::End => model.step(isize::MAX),
            KeyCode::Home => model.step(isize::MIN),
            KeyCode::Tab => model.next_pane(),
            _ => {}
        }
    }
    Ok(())
}
