//! The kernel's structures, by the names of their members.

use exoscope_linux::{GuestText, Missing};
use exoscope_memory::VirtAddr;
use exoscope_types::{Form, TypeRef, Types};

use crate::error::Problem;
use crate::listing::{self, Draft};
use crate::{Error, ErrorKind, Guest, Listing, Result, Space};

/// `PATH_MAX`. Text behind a pointer is cut here.
const MAX_TEXT: u64 = 4096;
const MAX_LISTED: usize = 1 << 22;

/// A place in the kernel's memory, with its type. It holds no bytes: each read of it is fresh.
///
/// ```no_run
/// let mut guest = exoscope::Guest::open("web-1")?;
/// let idle = guest.variable("init_task")?;
/// let head = guest.member(idle, "tasks")?;
/// for task in guest.list(head, "task_struct", "tasks")?.rows {
///     let (name, user) = (guest.member(task, "comm")?, guest.member(task, "cred.uid.val")?);
///     println!("{} runs as {}", guest.text(name)?, guest.integer(user)?);
/// }
/// # Ok::<(), exoscope::Error>(())
/// ```
///
/// It belongs to the [`Guest`] that made it, and to one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Object {
    address: u64,
    of_type: TypeRef,
    /// For a bit field: its first bit in the first byte, and its length.
    bits: Option<(u8, u8)>,
    /// The types that `of_type` counts in.
    edition: (u64, usize),
}

/// What sort of thing an [`Object`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape {
    /// An integer, an enumeration or a bit field.
    Integer,
    /// A pointer.
    Pointer,
    /// An array of `char`.
    Text,
    /// Another array, of this many elements. A flexible one has none.
    Array(u64),
    /// A structure or a union.
    Structure,
    /// `void`, a function, or a type that is only declared.
    Opaque,
}

impl Object {
    /// Where it starts.
    pub fn address(self) -> u64 {
        self.address
    }

    /// One of the same type at another address.
    pub fn at(self, address: u64) -> Self {
        Self { address, ..self }
    }
}

impl Guest {
    /// A variable of the kernel's. BTF has the types of few, so exoscope knows those of the most
    /// wanted. For another, give its [`Self::symbol`] and its type to [`Self::object`].
    pub fn variable(&mut self, name: &str) -> Result<Object> {
        let address = self.symbol(name)?;
        let of_type =
            self.look(|look| Ok(look.type_of_variable(name.as_bytes(), VirtAddr(address))))?;
        let hint = "look the symbol up, and make an object of its type at that address";
        let of_type =
            of_type.ok_or_else(|| self.lacks(&format!("the type of {name} is not known"), hint))?;
        Ok(Object { address, of_type, bits: None, edition: self.edition() })
    }

    /// What lies at an address, if it is of a type such as `task_struct`, `struct page *` or `u32[4]`.
    pub fn object(&mut self, type_name: &str, address: u64) -> Result<Object> {
        self.refresh()?;
        let hint =
            "give a structure's name, or a type as C spells it; a module's own types are not read";
        let of_type = self.kernel.types().lookup(type_name);
        let of_type = of_type
            .ok_or_else(|| self.lacks(&format!("its kernel has no type {type_name}"), hint))?;
        Ok(Object { address, of_type, bits: None, edition: self.edition() })
    }

    /// The member at a path such as `mm.pgd`. Pointers on the way are followed.
    pub fn member(&mut self, mut object: Object, path: &str) -> Result<Object> {
        for name in path.split('.') {
            if let Form::Pointer(_) = self.form(object)? {
                object = self.follow(object)?;
            }
            object = self.own_member(object, name)?;
        }
        Ok(object)
    }

    /// How far into a type the member at a path lies, in bytes.
    pub fn offset_of(&mut self, type_name: &str, path: &str) -> Result<u64> {
        let start = self.object(type_name, 0)?;
        Ok(self.inner_member(start, path)?.address)
    }

    /// What a pointer points at, even if it is null.
    pub fn follow(&mut self, pointer: Object) -> Result<Object> {
        let Form::Pointer(of_type) = self.form(pointer)? else {
            return Err(self.is_no(pointer, "pointer"));
        };
        Ok(Object { address: self.integer(pointer)? as u64, of_type, ..pointer })
    }

    /// An element of an array, or one of those that a pointer points at.
    pub fn element(&mut self, array: Object, index: u64) -> Result<Object> {
        let first = match self.form(array)? {
            Form::Array(_, len @ 1..) if index >= len.into() => {
                return Err(self
                    .lacks(&format!("an array of {len} has no element {index}"), "count from 0"));
            }
            Form::Array(of_type, _) => Object { of_type, ..array },
            Form::Pointer(_) => self.follow(array)?,
            _ => return Err(self.is_no(array, "array")),
        };
        let stride = self.size_of(first)?;
        Ok(self.moved(first, index.wrapping_mul(stride)))
    }

    /// Each online CPU's own copy of a per-CPU variable, or of what a per-CPU pointer points at.
    pub fn per_cpu(&mut self, variable: Object) -> Result<Vec<Object>> {
        self.form(variable)?;
        let places = self.look(|look| {
            let place = |cpu| look.per_cpu(VirtAddr(variable.address), cpu);
            Ok(look.cpus().map(|cpus| Vec::from_iter(cpus.into_iter().map(place))))
        })?;
        let places = places.map_err(|unreadable| Problem::from(unreadable).at(&self.target))?;
        Ok(places.into_iter().map(|at| variable.at(at.0)).collect())
    }

    /// The structures on the list that starts at a `list_head` or an `hlist_head`, in which they are
    /// linked by the member at `link`. A list that loops or is broken gives a warning.
    pub fn list(&mut self, head: Object, type_name: &str, link: &str) -> Result<Listing<Object>> {
        let entry = self.object(type_name, 0)?;
        let link = self.inner_member(entry, link)?;
        if self.kernel.types().field(link.of_type, "next").is_none() {
            return Err(self.is_no(link, "list's link"));
        }
        let link = link.address;
        self.form(head)?;
        let has = |name| self.kernel.types().field(head.of_type, name).is_some();
        let is_hashed = has("first");
        if !(is_hashed || has("next") && has("prev")) {
            return Err(self.is_no(head, "list's head"));
        }
        self.ask(|guest| {
            listing::settle(&guest.opened.source, &guest.kernel, &mut Default::default(), |look| {
                let (start, mut rows) = (VirtAddr(head.address), Vec::new());
                let visit = |at: VirtAddr| {
                    rows.push(entry.at(at.0));
                    Ok(())
                };
                let outcome = match is_hashed {
                    true => look.each_hashed(start, link, MAX_LISTED, visit),
                    false => look.each_listed(start, link, MAX_LISTED, visit),
                };
                let warnings =
                    Vec::from_iter(outcome.err().map(|damage| damage.in_table("the list")));
                Ok(Draft { is_complete: outcome.is_ok(), listing: Listing { rows, warnings } })
            })
        })
    }

    /// The value of an integer, an enumeration, a bit field or a pointer.
    pub fn integer(&mut self, object: Object) -> Result<i128> {
        let (is_signed, size) =
            match (self.form(object)?, self.kernel.types().size_of(object.of_type)) {
                (Form::Integer(is_signed), Some(size @ 1..=8)) => (is_signed, size as u8),
                (Form::Pointer(_), Some(size)) => (false, size as u8),
                _ => return Err(self.is_no(object, "integer of up to 64 bits")),
            };
        let (first, len) =
            object.bits.map_or((0, 8 * size), |(first, len)| (first, len.min(8 * size)));
        let mut bytes = [0; 16];
        self.read(Space::Kernel, object.address, &mut bytes[..(first + len).div_ceil(8).into()])?;
        let (raised, unused) = (u128::from_le_bytes(bytes) << (128 - first - len), 128 - len);
        Ok(if is_signed { raised as i128 >> unused } else { (raised >> unused) as i128 })
    }

    /// The text in an array of bytes, or that a pointer points at, up to a NUL or 4,096 bytes.
    pub fn text(&mut self, object: Object) -> Result<GuestText> {
        let (address, limit) = match self.form(object)? {
            Form::Array(_, 0) => (object.address, MAX_TEXT),
            Form::Array(..) => (object.address, self.size_of(object)?.min(MAX_TEXT)),
            Form::Pointer(_) => (self.follow(object)?.address, MAX_TEXT),
            _ => return Err(self.is_no(object, "text")),
        };
        self.read_text(Space::Kernel, address, limit as usize)
    }

    /// What sort of thing an object is.
    pub fn shape(&mut self, object: Object) -> Result<Shape> {
        Ok(match self.form(object)? {
            Form::Integer(_) => Shape::Integer,
            Form::Pointer(_) => Shape::Pointer,
            Form::Array(element, _) if self.kernel.types().is_character(element) => Shape::Text,
            Form::Array(_, len) => Shape::Array(len.into()),
            Form::Composite => Shape::Structure,
            Form::Opaque => Shape::Opaque,
        })
    }

    /// How many bytes an object takes.
    pub fn size_of(&mut self, object: Object) -> Result<u64> {
        self.types_of(object)?
            .size_of(object.of_type)
            .ok_or_else(|| self.is_no(object, "type with a size"))
    }

    /// The type of an object, as C spells it.
    pub fn type_name(&mut self, object: Object) -> Result<GuestText> {
        Ok(self.types_of(object)?.spell(object.of_type)[..].into())
    }

    /// The names of the members of a structure or union, with those of its anonymous parts.
    pub fn member_names(&mut self, object: Object) -> Result<Vec<GuestText>> {
        Ok(self.types_of(object)?.field_names(object.of_type).into_iter().map(Into::into).collect())
    }

    /// The member at a path that leads through no pointer.
    fn inner_member(&mut self, object: Object, path: &str) -> Result<Object> {
        path.split('.').try_fold(object, |object, name| self.own_member(object, name))
    }

    fn own_member(&mut self, object: Object, name: &str) -> Result<Object> {
        let Some(field) = self.types_of(object)?.field(object.of_type, name) else {
            let cause =
                format!("{} has no member {name}", self.type_name(object)?.to_string_lossy());
            return Err(
                self.lacks(&cause, "members differ between kernels; list those that this one has")
            );
        };
        let bits = (field.bit_size > 0).then_some(((field.bit_offset % 8) as u8, field.bit_size));
        Ok(self.moved(Object { of_type: field.of_type, bits, ..object }, field.bit_offset / 8))
    }

    fn moved(&self, object: Object, bytes: u64) -> Object {
        object.at(self.kernel.wrap(VirtAddr(object.address) + bytes).0)
    }

    /// Inferred types are made anew once a module shows how one is laid out.
    fn edition(&self) -> (u64, usize) {
        (self.boot, self.kernel.types().count())
    }

    fn types_of(&mut self, object: Object) -> Result<&Types> {
        self.refresh()?;
        if object.edition != self.edition() {
            let cause = "the object is of an earlier boot, or of another guest";
            return Err(Problem::new(ErrorKind::Gone, cause, "look it up again").at(&self.target));
        }
        Ok(self.kernel.types())
    }

    fn form(&mut self, object: Object) -> Result<Form> {
        Ok(self.types_of(object)?.form(object.of_type))
    }

    fn lacks(&self, cause: &str, hint: &str) -> Error {
        let problem = match self.kernel.types().is_sketch() {
            true => Problem::from(Missing::Btf).because(cause),
            false => Problem::quoting(ErrorKind::NotFound, cause, hint),
        };
        problem.at(&self.target)
    }

    fn is_no(&self, object: Object, what: &str) -> Error {
        let name = self.kernel.types().spell(object.of_type);
        let cause = format!("{} is no {what}", String::from_utf8_lossy(&name));
        Problem::quoting(
            ErrorKind::WrongType,
            &cause,
            "ask for its shape, or for one of its members",
        )
        .at(&self.target)
    }
}
