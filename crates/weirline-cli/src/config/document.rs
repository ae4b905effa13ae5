//! Walks a parsed file, keeping every mistake with its place. A key that nothing asks for is one.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::report::Mistake;
use super::values::{Parse, closest, described, scalar};

type Path = Vec<String>;

pub(super) struct Document<'a> {
    table: &'a DeTable<'a>,
    /// Every path asked for, and whether it is a section whose keys are asked for in turn.
    known: RefCell<BTreeMap<Path, bool>>,
    places: RefCell<BTreeMap<Path, Range<usize>>>,
    /// The first mistake of each path: later ones would only follow from it.
    mistakes: RefCell<BTreeMap<Path, Mistake>>,
}

pub(super) struct Section<'a> {
    document: &'a Document<'a>,
    path: Path,
    table: Option<&'a DeTable<'a>>,
}

impl<'a> Document<'a> {
    pub(super) fn new(table: &'a DeTable<'a>) -> Self {
        Self {
            table,
            known: RefCell::default(),
            places: RefCell::default(),
            mistakes: RefCell::default(),
        }
    }

    pub(super) fn root(&'a self) -> Section<'a> {
        Section { document: self, path: Path::new(), table: Some(self.table) }
    }

    /// It is shown at the setting, or else at the nearest section above it.
    pub(super) fn complain_about(&self, path: &[String], message: &str) {
        let places = self.places.borrow();
        let span = (1..=path.len()).rev().find_map(|length| places.get(&path[..length]).cloned());
        self.record(path, span, message);
    }

    fn record(&self, path: &[String], span: Option<Range<usize>>, message: &str) {
        let mistake = Mistake { setting: path.join("."), span, message: message.into() };
        self.mistakes.borrow_mut().entry(path.into()).or_insert(mistake);
    }

    pub(super) fn finish(&self) -> Vec<Mistake> {
        self.refuse_unknown(&[], self.table);
        self.mistakes.take().into_values().collect()
    }

    #[cfg(test)]
    pub(super) fn settings_asked_for(&self) -> BTreeSet<String> {
        let known = self.known.borrow();
        known
            .iter()
            .filter(|(_, is_section)| !**is_section)
            .map(|(path, _)| path.join("."))
            .collect()
    }

    fn refuse_unknown(&self, section: &[String], table: &DeTable<'_>) {
        for (key, value) in table {
            let path = [section, &[key.get_ref().to_string()]].concat();
            let known = self.known.borrow().get(&path).copied();
            match (known, value.get_ref()) {
                (Some(true), DeValue::Table(inner)) => self.refuse_unknown(&path, inner),
                (Some(_), _) => {}
                (None, _) => {
                    self.record(&path, Some(key.span()), &self.advice(section, key.get_ref()))
                }
            }
        }
    }

    fn advice(&self, section: &[String], key: &str) -> String {
        let known = self.known.borrow();
        let split = || known.keys().filter_map(|path| path.split_last());
        let beside =
            || split().filter(|(_, parent)| *parent == section).map(|(name, _)| name.as_str());
        let homes: BTreeSet<_> = split()
            .filter(|(name, parent)| *name == key && !parent.is_empty())
            .map(|(_, parent)| format!("[{}]", parent.join(".")))
            .collect();
        if !homes.is_empty() {
            format!("unknown here; it belongs under {}", Vec::from_iter(homes).join(" or "))
        } else if let Some(name) = closest(key, beside()) {
            format!("unknown name; did you mean `{name}`?")
        } else {
            format!("unknown name; those known here are {}", Vec::from_iter(beside()).join(", "))
        }
    }
}

impl<'a> Section<'a> {
    fn path_of(&self, key: &str) -> Path {
        [&self.path[..], &[key.into()]].concat()
    }

    fn value(&self, key: &str, is_section: bool) -> Option<&'a Spanned<DeValue<'a>>> {
        self.document.known.borrow_mut().entry(self.path_of(key)).or_insert(is_section);
        let value = self.table?.get(key)?;
        self.document.places.borrow_mut().insert(self.path_of(key), value.span());
        Some(value)
    }

    pub(super) fn exists(&self) -> bool {
        self.table.is_some()
    }

    pub(super) fn holds_only_tables(&self) -> bool {
        self.table.is_some_and(|table| {
            !table.is_empty() && table.values().all(|value| value.get_ref().is_table())
        })
    }

    pub(super) fn keys(&self) -> Vec<&'a str> {
        self.table.into_iter().flat_map(|table| table.keys()).map(|key| &**key.get_ref()).collect()
    }

    pub(super) fn complain(&self, key: &str, message: &str) {
        self.document.complain_about(&self.path_of(key), message);
    }

    pub(super) fn complain_at_header(&self, message: &str) {
        self.document.complain_about(&self.path, message);
    }

    fn table(&self, key: &str, is_section: bool) -> Option<&'a DeTable<'a>> {
        let value = self.value(key, is_section)?.get_ref();
        if !value.is_table() {
            let header = self.path_of(key).join(".");
            self.complain(
                key,
                &format!("expected a section such as [{header}], found {}", described(value)),
            );
        }
        value.as_table()
    }

    pub(super) fn section(&self, key: &str) -> Self {
        Self { document: self.document, path: self.path_of(key), table: self.table(key, true) }
    }

    pub(super) fn get<T>(&self, key: &str, parse: Parse<T>) -> Option<T> {
        parse(self.value(key, false)?.get_ref()).map_err(|why| self.complain(key, &why)).ok()
    }

    pub(super) fn require<T>(&self, key: &str, parse: Parse<T>, example: &str) -> Option<T> {
        if self.value(key, false).is_none() {
            self.complain(
                key,
                &format!("missing; under [{}], add {key} = {example}", self.path.join(".")),
            );
        }
        self.get(key, parse)
    }

    /// Passes a value to its setter, if it is there and right.
    pub(super) fn apply<B, T>(
        &self,
        builder: B,
        key: &str,
        parse: Parse<T>,
        set: fn(B, T) -> B,
    ) -> B {
        match self.get(key, parse) {
            Some(value) => set(builder, value),
            None => builder,
        }
    }

    /// A table of free names. `a.b = 1` and `"a.b" = 1` are the same.
    pub(super) fn pairs(&self, key: &str) -> Vec<(String, String)> {
        let mut pairs = Vec::new();
        let mut tables = Vec::from_iter(self.table(key, false).map(|table| (String::new(), table)));
        while let Some((prefix, table)) = tables.pop() {
            for (name, value) in table {
                let full_name = format!("{prefix}{}", name.get_ref());
                if let DeValue::Table(inner) = value.get_ref() {
                    tables.push((full_name + ".", inner));
                    continue;
                }
                let path = [self.path_of(key), vec![full_name.clone()]].concat();
                let earlier = self.document.places.borrow_mut().insert(path.clone(), name.span());
                match scalar(value.get_ref()) {
                    _ if earlier.is_some() => {
                        self.document.complain_about(&path, "it is set twice")
                    }
                    Ok(value) => pairs.push((full_name, value)),
                    Err(why) => self.document.complain_about(&path, &why),
                }
            }
        }
        pairs
    }
}
