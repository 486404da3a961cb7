//! Works out what a kernel does not say of itself: where its data lies, and how that is laid out.
//!
//! Its functions have names, and their instructions hold addresses and offsets. Its structures have
//! shapes that chance does not produce. A fact is accepted only where two such witnesses agree on
//! one answer. Of many structures most must agree, so that a few torn ones change nothing.

mod code;
mod constants;
mod evidence;
mod findings;
mod kthreads;
mod memory;
mod modules;
mod pids;
mod recipes;
mod specimen;
mod system;
mod tasks;

use exoscope_memory::{AddressSpace, PageTables};
use exoscope_types::{Shape, Sketch};

use self::constants::Constants;
pub(crate) use self::evidence::Evidence;
use self::findings::Findings;
pub(crate) use self::recipes::WALL_SECONDS;
use self::tasks::Sample;
use crate::knowledge::Version;
use crate::{Look, Origin, Symbols};

/// Members that every kernel has, and that odd programs could hide.
const ESSENTIAL: [&str; 5] = ["exit_state", "self_exec_id", "real_cred", "pid.tasks", "pgd"];

/// The layouts that could be inferred.
pub(crate) struct Inferred {
    pub sketch: Sketch,
    pub origins: Vec<Origin>,
    /// Whether something that every running kernel shows is not among them.
    pub is_unfinished: bool,
    /// Whether the rest of `struct module` can be inferred once one is loaded.
    pub awaits_module: bool,
}

/// Adds to a table of functions the data that can be found, and says how each was.
pub(crate) fn add_symbols(
    space: &AddressSpace<'_>,
    tables: PageTables,
    symbols: &mut Symbols,
) -> Vec<Origin> {
    let constants = Constants::read(&Evidence::new(space, tables, symbols), tables);
    let exports = constants.exports(&Evidence::new(space, tables, symbols));
    let mut origins = vec![Origin::new("symbols", exports.len() as u64, "the tables of exports")];
    symbols.add(exports);
    let evidence = Evidence::new(space, tables, symbols);
    let mut found = constants.landmarks(&evidence);
    found.extend(recipes::all(&evidence));
    origins.extend(found.iter().cloned());
    add(symbols, &found);
    origins
}

fn add(symbols: &mut Symbols, found: &[Origin]) {
    symbols.add(
        found
            .iter()
            .map(|symbol| (symbol.fact.as_str().into(), exoscope_memory::VirtAddr(symbol.value))),
    );
}

/// Infers the members that processes, modules and their tables are read by.
pub(crate) fn layouts(
    space: &AddressSpace<'_>,
    tables: PageTables,
    symbols: &mut Symbols,
    version: Version,
) -> Inferred {
    let clock = Vec::from_iter(recipes::wall_seconds(&Evidence::new(space, tables, symbols)));
    add(symbols, &clock);
    let evidence = Evidence::new(space, tables, symbols);
    let mut inferred = layouts_by(&evidence, version, Sample::BROAD);
    if !ESSENTIAL
        .iter()
        .all(|fact| inferred.origins.iter().any(|origin| origin.fact.ends_with(fact)))
    {
        let narrowly = layouts_by(&evidence, version, Sample::ELDERS);
        inferred = std::cmp::max_by_key(narrowly, inferred, |inferred| inferred.origins.len());
    }
    inferred.origins.splice(..0, clock);
    inferred
}

fn layouts_by(evidence: &Evidence<'_, '_>, version: Version, sample: Sample) -> Inferred {
    let mut found = Findings::new(evidence, version);
    found.fixed("list_head.next", 0, Shape::Pointer(""));
    found.fixed("list_head.prev", evidence.word, Shape::Pointer(""));
    found.sketch.size("list_head", 2 * evidence.word);

    let tasks = tasks::infer(&mut found, sample);
    let has_memory = tasks.as_ref().and_then(|tasks| {
        pids::infer(&mut found, tasks);
        kthreads::infer(&mut found, tasks);
        memory::infer(&mut found, tasks)
    });
    system::infer(&mut found, has_memory.is_some());
    let awaits_module =
        modules::infer_tables(&mut found).is_some() && modules::infer_memory(&mut found).is_none();
    Inferred {
        sketch: found.sketch,
        origins: found.origins,
        is_unfinished: has_memory.is_none(),
        awaits_module,
    }
}

/// The same sketch with the rest of `struct module`, if one has been loaded since.
pub(crate) fn with_modules(look: &Look<'_>, sketch: &Sketch, version: Version) -> Option<Sketch> {
    let evidence = Evidence::new(&look.space, look.kernel.page_tables, &look.kernel.symbols);
    let mut found = Findings::new(&evidence, version);
    found.sketch = sketch.clone();
    modules::infer_memory(&mut found).map(|()| found.sketch)
}
