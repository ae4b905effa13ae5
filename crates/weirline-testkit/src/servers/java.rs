//! Java programs and their libraries, from the makers' own Maven artifacts.

use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;
use tempfile::TempDir;

const LOGGER: [&str; 2] = ["org.slf4j:slf4j-api:2.0.20", "org.slf4j:slf4j-simple:2.0.20"];

#[track_caller]
pub(super) fn succeed(command: &mut Command) {
    let done = command.output().expect("install JDK 25 and Maven 3.10");
    let said = [done.stdout, done.stderr].concat();
    assert!(done.status.success(), "{:.4000}", String::from_utf8_lossy(&said));
}

/// The folder with the jars of some `group:artifact:version` and of a logger, fetched once into the
/// user's cache.
pub(super) fn jars(artifacts: &[&str]) -> PathBuf {
    static FETCHING: Mutex<()> = Mutex::new(());
    let _alone = FETCHING.lock();
    let home = || std::env::home_dir().expect("a home folder").join(".cache");
    let cache =
        std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("weirline");
    let artifacts = [artifacts, &LOGGER].concat();
    let names = artifacts.iter().filter_map(|it| Some(it.split_once(':')?.1.replace(':', "-")));
    let jars = cache.join(Vec::from_iter(names).join("+"));
    if !jars.exists() {
        std::fs::create_dir_all(&cache).expect("a cache folder");
        let work = TempDir::new_in(&cache).expect("a temporary folder");
        let coordinates = |artifact: &str| -> String {
            let parts = ["groupId", "artifactId", "version"].into_iter().zip(artifact.split(':'));
            parts.map(|(tag, text)| format!("<{tag}>{text}</{tag}>")).collect()
        };
        let wanted: String = artifacts
            .iter()
            .map(|it| format!("<dependency>{}</dependency>", coordinates(it)))
            .collect();
        let own = coordinates("weirline:tests:1");
        let pom = format!(
            "<project><modelVersion>4.0.0</modelVersion>{own}<dependencies>{wanted}</dependencies></project>"
        );
        std::fs::write(work.path().join("pom.xml"), pom).expect("a file");
        let copy = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies";
        let arguments = ["-q", "-B", copy, "-DincludeScope=runtime", "-DoutputDirectory=jars"];
        succeed(Command::new("mvn").args(arguments).current_dir(work.path()));
        // Another process may have got there first.
        let _ = std::fs::rename(work.path().join("jars"), &jars);
    }
    jars
}

/// Compiles one Java file into `folder`, with javac's lints as errors, and gives the command that
/// runs it. `artifacts` are its libraries, each as `group:artifact:version`.
pub fn java_program(source: &Path, artifacts: &[&str], folder: &Path) -> Command {
    let libraries = jars(artifacts);
    let classpath = format!("{}:{}/*", folder.display(), libraries.display());
    let lints = ["-Xlint:all,-path,-classfile", "-Werror", "-proc:none"];
    succeed(
        Command::new("javac").args(lints).args(["-cp", &classpath, "-d"]).args([folder, source]),
    );
    let mut java = Command::new("java");
    java.args([
        "-XX:TieredStopAtLevel=1",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        "-cp",
        &classpath,
    ]);
    java.arg(source.file_stem().expect("a class's name"));
    java
}
