//! `struct module`, and the three tables of them.

use exoscope_memory::{PAGE_SIZE, VirtAddr};
use exoscope_types::Shape;

use super::Evidence;
use super::findings::Findings;
use super::recipes::is_module_tree;
use super::specimen::{Specimen, most, only};

const WINDOW: u64 = 1536;
const SAMPLED: usize = 16;
/// Code that is built in has objects in sysfs too.
const MAX_OBJECTS: usize = 1024;
const MAX_NAME: usize = 56;
const MAX_SIZE: u64 = 256 << 20;
const INT: Shape = Shape::Integer(4);
const POINTER: Shape = Shape::Pointer("");

/// The state, the link and the name come first. This needs no module to be loaded.
pub(super) fn infer_tables(found: &mut Findings<'_, '_>) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    evidence.symbols.address("modules")?;
    let (modules, name) = (sample(evidence), 3 * word);
    // The code reaches the name from the module, or from its link.
    let in_code = evidence.offsets(&["find_module_all"]);
    ((in_code.contains(&name) || in_code.contains(&(name - word)))
        && (modules.is_empty() || most(&modules, |module| module.text(name, MAX_NAME).is_some())))
    .then_some(())?;
    let why = "the code of find_module_all; any module on the list has a name there";
    found.accept("module.state", 0, INT, why);
    found.accept("module.list", word, Shape::Structure("list_head"), why);
    found.accept("module.name", name, Shape::Integer(1).times(MAX_NAME as u64), why);
    found.sketch.enumeration(
        "module_state",
        1,
        &["MODULE_STATE_COMING", "MODULE_STATE_GOING", "MODULE_STATE_UNFORMED"],
    );

    if let Some(owner) = owner_in_sysfs(evidence) {
        found.accept("module_kobject.mod", owner, POINTER, "the code of show_initstate and show_coresize; it is null, or a module of the same name");
        found.fixed("module_kobject.kobj.entry", word, Shape::Structure("list_head"));
        found.fixed("kset.list", 0, Shape::Structure("list_head"));
    }
    if evidence.symbols.address("mod_tree").is_some_and(|tree| is_module_tree(evidence, tree)) {
        found.sketch.size("rb_root", word);
        found.fixed("rb_root.rb_node", 0, POINTER);
        found.sketch.size("rb_node", 3 * word);
        for (index, path) in
            (0..).zip(["rb_node.__rb_parent_color", "rb_node.rb_right", "rb_node.rb_left"])
        {
            found.fixed(path, index * word, POINTER);
        }
        found.fixed("mod_tree_root.root.seq.sequence", 0, INT);
        found.accept(
            "mod_tree_root.root.tree",
            word,
            Shape::Structure("rb_root").times(2),
            "twin trees lie there; their bounds follow",
        );
        found.fixed("mod_tree_node.mod", 0, POINTER);
        found.fixed("mod_tree_node.node.node", word, Shape::Structure("rb_node").times(2));
    }
    Some(())
}

/// The objects of `/sys/module`, the newest first. Each starts with its name and its link.
fn objects(evidence: &Evidence<'_, '_>) -> Vec<Specimen> {
    let set = evidence.symbols.address("module_kset").and_then(|set| evidence.follow(set));
    let nodes = set.into_iter().flat_map(|set| evidence.nodes(set, true)).take(MAX_OBJECTS);
    nodes.map(|node| evidence.copy(node - evidence.word, 32 * evidence.word)).collect()
}

fn owner_in_sysfs(evidence: &Evidence<'_, '_>) -> Option<u64> {
    let (objects, word) = (objects(evidence), evidence.word);
    let [state, size] =
        ["show_initstate", "show_coresize"].map(|function| evidence.offsets(&[function]));
    only(state.intersection(&size).copied().filter(|&owner| {
        let is_namesake = |object: &Specimen| {
            evidence.text(object.pointer(owner) + 3 * word) == evidence.text(object.pointer(0))
        };
        (7 * word..32 * word).contains(&owner)
            && most(&objects, |object| object.long(owner) == 0 || is_namesake(object))
    }))
}

/// Those on the list. If that is empty, sysfs may have one that has left it.
fn sample(evidence: &Evidence<'_, '_>) -> Vec<Specimen> {
    let nodes =
        evidence.symbols.address("modules").into_iter().flat_map(|head| evidence.nodes(head, true));
    let mut modules = Vec::from_iter(nodes.take(SAMPLED).map(|node| node - evidence.word));
    if let Some(owner) = modules.is_empty().then(|| owner_in_sysfs(evidence)).flatten() {
        modules.extend(
            objects(evidence)
                .iter()
                .map(|object| object.pointer(owner))
                .filter(|module| !module.is_null())
                .take(SAMPLED),
        );
    }
    modules.into_iter().map(|module| evidence.copy(module, WINDOW)).collect()
}

/// Where its memory is recorded. One of the parts holds the structure itself.
pub(super) fn infer_memory(found: &mut Findings<'_, '_>) -> Option<()> {
    let (evidence, word) = (found.evidence, found.evidence.word);
    // One that is unformed has filled in little.
    let modules = Vec::from_iter(sample(evidence).into_iter().filter(|module| module.int(0) <= 1));
    let is_self = |&at: &u64| most(&modules, |module| module.pointer(at) == module.address);
    let selves = Vec::from_iter(modules.first()?.places(word).filter(is_self));
    let is_flat = found.version < (4, 5);
    let distances: &[u64] = if is_flat { &[word + 4] } else { &[word, word + 4, 2 * word + 4] };
    let holds_itself = |&(base, size): &(u64, u64)| {
        most(&modules, |module| {
            let (start, len): (VirtAddr, u64) = (module.pointer(base), module.int(size));
            start.0.is_multiple_of(PAGE_SIZE)
                && module.address - start < len
                && len <= MAX_SIZE
                && evidence.is_pointer(start + ((len - 1) & !3))
        })
    };
    let mut guesses = modules[0]
        .places(word)
        .flat_map(|base| distances.iter().map(move |distance| (base, base + distance)));
    let (base, size) = guesses.find(holds_itself)?;
    let nodes = Vec::from_iter(selves.iter().copied().filter(|&at| at > base));
    let stride = if let [first, second, ..] = nodes[..] { second - first } else { word + 16 };
    let is_split = !is_flat && nodes.len() >= 3;
    let first = if is_split { base.checked_sub(stride)? } else { base };
    let read = if is_split { first..first + 4 * stride } else { size..size + 1 };
    evidence.offsets(&["show_coresize"]).range(read).next()?;

    let why = "the code of show_coresize; the memory that it names holds the module";
    let in_sysfs = *selves.first().filter(|&&at| at < first)?;
    found.accept(
        "module.mkobj.mod",
        in_sysfs,
        POINTER,
        "it is a module's first pointer to itself; it precedes the memory",
    );
    if is_flat {
        found.accept("module.module_core", base, POINTER, why);
        found.accept("module.core_size", size, INT, why);
        found.fixed("module.module_init", base - word, POINTER);
        for (path, offset) in [
            ("module.init_size", size - 4),
            ("module.core_text_size", size + 8),
            ("module.core_ro_size", size + 16),
        ] {
            found.fixed(path, offset, INT);
        }
    } else if is_split {
        found.sketch.size("module_memory", stride);
        found.accept("module_memory.base", 0, POINTER, why);
        found.accept("module_memory.size", size - base, INT, why);
        found.fixed("module_memory.mtn.mod", nodes[0] - base, POINTER);
        found.accept("module.mem", first, Shape::Structure("module_memory").times(7), why);
        found.sketch.enumeration(
            "mod_mem_type",
            0,
            &["MOD_TEXT", "MOD_DATA", "MOD_RODATA", "MOD_RO_AFTER_INIT"],
        );
    } else {
        found.sketch.size("module_layout", stride);
        found.fixed("module_layout.base", 0, POINTER);
        let sizes = [
            "module_layout.size",
            "module_layout.text_size",
            "module_layout.ro_size",
            "module_layout.ro_after_init_size",
        ];
        for (index, path) in (0..).zip(sizes).take(if found.version < (4, 8) { 3 } else { 4 }) {
            found.fixed(path, word + 4 * index, INT);
        }
        nodes.first().inspect(|&node| found.fixed("module_layout.mtn.mod", node - base, POINTER));
        found.accept("module.core_layout", base, Shape::Structure("module_layout"), why);
        found.accept("module.init_layout", base + stride, Shape::Structure("module_layout"), why);
    }
    Some(())
}
