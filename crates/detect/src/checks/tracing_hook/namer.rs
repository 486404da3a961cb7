//! Traces each attachment to its owner, and gives it names.

use exoscope_linux::{
    Attachment, BpfProgram, GuestText, Handler, HookSite, Look, MappedModule, Mechanism, Owner,
    RegionKind,
};
use exoscope_memory::VirtAddr;
use foldhash::HashMap;

use super::sensitive::is_sensitive;
use super::writers::Writers;
use crate::Hook;
use crate::checks::places::Places;

/// One handler at more sites than this is one hook.
const MAX_SITES: usize = 16;
/// A BPF program has its own record, which says more than that of the code that calls it.
const BPF_GO_BETWEENS: [&[u8]; 2] = [b"__bpf_trace_", b"bpf_trampoline_"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Listed,
    Hidden,
    Unknown,
}

pub(super) struct Traced {
    pub hook: Hook,
    pub standing: Standing,
    pub address: VirtAddr,
    /// A function that it redirects, and that lists or authorises something.
    pub sensitive_site: Option<GuestText>,
}

#[derive(Clone)]
struct Description {
    owner: String,
    handler: String,
    identity: String,
}

/// Remembers what is costly to read, for as long as it is in use.
#[derive(Default)]
pub(super) struct Namer {
    /// By the handler's address, and its module's load number or its program's id.
    descriptions: HashMap<(VirtAddr, u64), Description>,
    pub writers: Writers,
}

impl Namer {
    /// The hooks, and the records of owners that could not be read.
    pub fn trace(
        &mut self,
        look: &Look<'_>,
        attachments: &[Attachment],
    ) -> (Vec<Traced>, Vec<String>) {
        let mut groups = HashMap::<_, Vec<&Attachment>>::default();
        for attachment in attachments {
            let key = (attachment.mechanism, address(&attachment.handler), attachment.redirects);
            groups.entry(key).or_default().push(attachment);
        }
        let (places, mut all) = (Places::new(look), Vec::new());
        let mut earlier = std::mem::take(&mut self.descriptions);
        self.writers.start_look();
        for ((mechanism, address, redirects), group) in groups {
            let handler = &group[0].handler;
            let (standing, generation) = standing(&places, handler);
            let description = self.descriptions.entry((address, generation)).or_insert_with(|| {
                let known = earlier.remove(&(address, generation)).filter(|_| generation != 0);
                known.unwrap_or_else(|| describe(&places, handler))
            });
            let is_go_between = places.module(address).is_none()
                && mechanism != Mechanism::Bpf
                && BPF_GO_BETWEENS
                    .iter()
                    .any(|prefix| description.handler.as_bytes().starts_with(prefix));
            if is_go_between || standing == Standing::Unknown && !places.map().damage.is_empty() {
                continue;
            }
            let is_exposed = |attachment: &&Attachment| {
                is_sensitive(&site_name(&places, &attachment.site).to_string_lossy())
            };
            let redirects = match handler {
                Handler::Program(BpfProgram { id, .. }) if !redirects => {
                    self.writers.writes(&places, (address, *id))
                        // Filters of packets have tail calls by the thousand.
                        || group.iter().any(is_exposed) && self.writers.leads_to_one(&places, address)
                }
                _ => redirects,
            };
            let mut add = |site: GuestText, sensitive_site| {
                let [owner, handler, identity] =
                    [&description.owner, &description.handler, &description.identity]
                        .map(|text| text.as_str().into());
                all.push(Traced {
                    hook: Hook { mechanism, site, owner, handler, redirects, identity },
                    standing,
                    address,
                    sensitive_site,
                });
            };
            let is_redirected =
                |site: &GuestText| redirects && is_sensitive(&site.to_string_lossy());
            let mut sites = group.iter().map(|attachment| site_name(&places, &attachment.site));
            if group.len() > MAX_SITES {
                let sensitive = if redirects { sites.find(is_redirected) } else { None };
                add(format!("{} places", group.len()).as_str().into(), sensitive);
            } else {
                sites.for_each(|site| add(site.clone(), Some(site).filter(is_redirected)));
            }
        }
        (all, places.gaps())
    }
}

fn address(handler: &Handler) -> VirtAddr {
    match handler {
        Handler::Code(address) | Handler::Program(BpfProgram { address, .. }) => *address,
    }
}

/// With a number that tells this owner from any other at its address, or zero.
fn standing(places: &Places<'_, '_>, handler: &Handler) -> (Standing, u64) {
    let listed_unless = |is_hidden| if is_hidden { Standing::Hidden } else { Standing::Listed };
    match (handler, places.owner(address(handler))) {
        (Handler::Program(program), _) => (listed_unless(program.is_hidden), program.id.into()),
        (_, Some(Owner::Module(index, RegionKind::Text | RegionKind::Init))) => {
            let MappedModule { module, is_hidden, .. } = &places.map().modules[index];
            let number = places.look.modules().ok().and_then(|all| all.load_number(module).ok());
            (listed_unless(*is_hidden), number.unwrap_or(0))
        }
        (_, Some(Owner::Kernel(RegionKind::Text))) => (Standing::Listed, 1),
        (_, Some(Owner::Bpf(_))) => (Standing::Listed, 0),
        _ => (Standing::Unknown, 0),
    }
}

fn describe(places: &Places<'_, '_>, handler: &Handler) -> Description {
    let at = address(handler);
    let (owner, identity) = match (handler, places.module(at)) {
        (Handler::Program(program), _) => return describe_program(program),
        (_, Some(module)) => (format!("module {}", module.module.name), places.identity(module)),
        _ if standing(places, handler).0 == Standing::Listed => ("kernel".into(), "kernel".into()),
        _ => ("unknown".into(), "unknown".into()),
    };
    Description { owner, handler: places.function_name(at), identity }
}

fn describe_program(program: &BpfProgram) -> Description {
    let (name, tag) = (&program.name, u64::from_be_bytes(program.tag));
    let user = program.uid.map(|uid| format!(" of user {uid}")).unwrap_or_default();
    Description {
        owner: format!("BPF program {}{user}", program.id),
        handler: if name.as_bytes().is_empty() { format!("{tag:016x}") } else { name.to_string() },
        identity: format!("bpf {tag:016x}"),
    }
}

fn site_name(places: &Places<'_, '_>, site: &HookSite) -> GuestText {
    match site {
        // ftrace's site may lie just behind an `endbr64`.
        HookSite::Code(at) => {
            let name = places.function_name(*at);
            name.strip_suffix("+0x4").unwrap_or(&name).into()
        }
        HookSite::Named(name) => name.clone(),
        HookSite::Everywhere => "every function".into(),
    }
}
