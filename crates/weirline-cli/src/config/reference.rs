//! The list of every setting, which tests hold to what the parser knows and to the real defaults.

pub(crate) const REFERENCE: &str = include_str!("reference.toml");

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use toml::de::DeTable;

    use super::super::{Config, Document};
    use super::*;

    #[test]
    fn it_names_exactly_the_settings_that_the_parser_asks_for() {
        let all = REFERENCE.split_once("\n\n").unwrap().1.replace("\n# ", "\n");
        let table = DeTable::parse(&all).unwrap();
        let document = Document::new(table.get_ref());
        Config::read_all(&document, Path::new(""));
        let (mut section, mut named) = ("", BTreeSet::new());
        for name in all.lines().filter_map(|line| line.split([' ', ']']).next()) {
            match name.strip_prefix('[') {
                Some(header) => section = header,
                None => named.extend((!name.is_empty()).then(|| format!("{section}.{name}"))),
            }
        }
        let shared = named.iter().filter(|name| !name.ends_with(".url"));
        let shared =
            Vec::from_iter(shared.map(|name| name.replace("sink.postgres", "sink.sqlite")));
        named.extend(shared);
        assert_eq!(document.settings_asked_for(), named);
    }

    #[test]
    fn its_values_are_the_defaults() {
        let least = "kafka.brokers = 'localhost:9092'\nsource = { topics = ['payments'], group = 'billing' }\n[sink.stdout]";
        let [listed, default] = [REFERENCE, least].map(|source| {
            let config = Config::from_source(source, Path::new("")).unwrap();
            let is_plain = |line: &&str| !line.starts_with("[sink.") && !line.starts_with("body");
            let plain = Vec::from_iter(source.lines().filter(is_plain)).join("\n");
            // This sink has no defaults of its own for the engine.
            let http = format!("{plain}\n[sink.http]\nurl = 'http://host'");
            let engine = Config::from_source(&http, Path::new("")).unwrap().engine;
            let super::super::Sink::Stdout(sink) = &config.sink else { unreachable!() };
            let ports = [config.admin.address, config.recovery.console.address];
            format!("{engine:?} {sink:?} {ports:?} {:?}", config.recovery())
        });
        assert_eq!(listed, default);
    }
}
