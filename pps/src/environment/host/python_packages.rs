//! Finds the packages that a Python interpreter can import.
//!
//! An installed package is identified by its `RECORD`, which has the hash of each of its files. So
//! the cost follows the number of packages, and an identical reinstall changes nothing. An editable
//! install has its files elsewhere, and those are hashed one by one.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use tusk_format::Hash;

use super::{
    python_modules,
    scan::{FileKind, Scan},
};

const VENV_MARKER: &str = "pyvenv.cfg";
const CONDA_MARKER: &str = "conda-meta";

/// Returns whether `path` has a name such as `python` or `python3.13`.
pub fn is_interpreter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.');
    ["python", "pypy"].contains(&stem)
}

/// Returns `PREFIX` for the program `PREFIX/bin/NAME`.
fn get_prefix(program: &Path) -> &Path {
    program.ancestors().nth(2).unwrap_or(program)
}

pub fn is_in_virtual_environment(scan: &mut Scan, interpreter: &Path) -> bool {
    let prefix = get_prefix(interpreter);
    [VENV_MARKER, CONDA_MARKER].iter().any(|name| scan.observe_path(&prefix.join(name)).is_some())
}

/// If `path` is a pyenv shim, returns the programs that pyenv's global versions have for it.
pub fn resolve_pyenv_shim(scan: &mut Scan, path: &Path) -> Option<Vec<PathBuf>> {
    let root = get_prefix(path);
    if !path.parent()?.ends_with("shims") || !scan.is_directory(&root.join("versions")) {
        return None;
    }
    let name = path.file_name()?;
    let installed_versions = scan.list_directory(&root.join("versions"), usize::MAX);
    let mut programs = Vec::new();
    for selected in scan.read_text(&root.join("version")).split_whitespace() {
        for version in &installed_versions {
            if version == selected || version.starts_with(&format!("{selected}.")) {
                programs.push(root.join("versions").join(version).join("bin").join(name));
            }
        }
    }
    if programs.is_empty() {
        programs.push(Path::new("/usr/bin").join(name));
    }
    Some(programs)
}

/// Adds the packages of `interpreter`. `home` has the user's own site directory.
pub fn add_installation(scan: &mut Scan, interpreter: &Path, home: Option<&Path>) {
    let prefix = get_prefix(interpreter);
    if scan.observe_file(&prefix.join(VENV_MARKER)).is_some() {
        for directory in list_site_directories(scan, &prefix.join("lib"), "py") {
            add_site_directory(scan, &directory, true);
        }
        let config = scan.read_text(&prefix.join(VENV_MARKER)).to_lowercase().replace(' ', "");
        if !config.contains("include-system-site-packages=true") {
            return;
        }
    }

    let Ok(base_interpreter) = interpreter.canonicalize() else { return };
    let prefix = get_prefix(&base_interpreter);
    let versioned_name = base_interpreter.file_name().unwrap_or_default().to_string_lossy();
    let mut library_directories =
        ["lib", "lib64", "local/lib"].map(|name| prefix.join(name)).to_vec();
    library_directories.extend(home.map(|home| home.join(".local/lib")));
    for library_directory in library_directories {
        for directory in list_site_directories(scan, &library_directory, &versioned_name) {
            add_site_directory(scan, &directory, false);
        }
    }
    // Debian shares this directory among all versions.
    add_site_directory(scan, &prefix.join("lib/python3/dist-packages"), false);
    add_conda_packages(scan, &prefix.join(CONDA_MARKER));
}

/// Returns the site directories below the entries of `library_directory` that start with `name_prefix`.
fn list_site_directories(
    scan: &mut Scan,
    library_directory: &Path,
    name_prefix: &str,
) -> Vec<PathBuf> {
    let names = scan.list_directory(library_directory, usize::MAX);
    let names = names.iter().filter(|name| name.starts_with(name_prefix));
    names
        .cartesian_product(["site-packages", "dist-packages"])
        .map(|(name, site)| library_directory.join(name).join(site))
        .collect()
}

/// Conda has a file `NAME-VERSION-BUILD.json` for each package, native libraries included.
fn add_conda_packages(scan: &mut Scan, directory: &Path) {
    if !scan.mark_visited("conda", directory) {
        return;
    }
    for file_name in scan.list_directory(directory, usize::MAX) {
        if let Some(name) = file_name.rsplitn(3, '-').nth(2) {
            scan.add_hash(format!("conda package {name}"), Hash::of_value(&file_name));
        }
    }
}

/// Adds a directory that `PYTHONPATH` or a `.pth` file puts on the import path.
pub fn add_search_directory(scan: &mut Scan, directory: &Path) {
    let names = scan.list_directory(directory, usize::MAX);
    if names.iter().any(|name| name.ends_with(".dist-info")) {
        add_site_directory(scan, directory, true);
    } else {
        scan.python_source_roots.insert(directory.into());
    }
}

/// `hashes_unlisted` also adds the directories that no `RECORD` lists. That is left out for a
/// system's site directory, where most packages have no `RECORD`.
fn add_site_directory(scan: &mut Scan, directory: &Path, hashes_unlisted: bool) {
    if !scan.mark_visited("site", directory) {
        return;
    }
    let names = scan.list_directory(directory, usize::MAX);
    let mut listed_names = BTreeSet::new();
    for name in &names {
        if name.ends_with(".dist-info") || name.ends_with(".egg-info") || name.ends_with(".egg") {
            listed_names.extend(add_distribution(scan, directory, name));
        }
    }

    for name in &names {
        let path = directory.join(name);
        if name.ends_with(".pth") {
            scan.add_file(format!("Python module {name}"), &path, FileKind::Program);
            add_path_file_targets(scan, directory, &path);
        } else if name.ends_with(".py") {
            scan.add_file(format!("Python module {name}"), &path, FileKind::Program);
            if name.contains("editable") {
                add_finder_targets(scan, &path);
            }
        } else if hashes_unlisted && !listed_names.contains(name) {
            python_modules::add_entry(scan, directory, name);
        }
    }
}

/// Adds the package whose metadata is in `metadata_name`, such as `numpy-2.3.0.dist-info`. Returns
/// the top-level names of the files that its `RECORD` has hashes of.
fn add_distribution(scan: &mut Scan, directory: &Path, metadata_name: &str) -> BTreeSet<String> {
    let record = scan.read_text(&directory.join(metadata_name).join("RECORD"));
    let mut hashed_lines = BTreeSet::new();
    let mut top_level_names = BTreeSet::new();
    for line in record.lines() {
        let top_level_name = line.split(['/', ',']).next().unwrap_or_default();
        let has_hash = line.rsplit(',').nth(1).is_some_and(|hash| !hash.is_empty());
        // Scripts, metadata and bytecode depend on the installer, its options and the location.
        let is_generated =
            ["..", metadata_name].contains(&top_level_name) || line.contains(".pyc,");
        if has_hash && !is_generated {
            hashed_lines.insert(line);
            top_level_names.insert(top_level_name.to_owned());
        }
    }

    let stem = metadata_name.rsplit_once('.').map_or(metadata_name, |(stem, _)| stem);
    let (name, version) = stem.split_once('-').unwrap_or((stem, ""));
    let hash = Hash::of_value(&(version, hashed_lines));
    scan.add_hash(format!("Python package {}", name.to_lowercase()), hash);
    top_level_names
}

/// Each line of a `.pth` file is a comment, an `import` statement or a directory to import from.
fn add_path_file_targets(scan: &mut Scan, site_directory: &Path, path_file: &Path) {
    for line in scan.read_text(path_file).lines().map(str::trim_end) {
        if !line.is_empty() && !line.starts_with('#') && !line.starts_with("import ") {
            add_search_directory(scan, &site_directory.join(line));
        }
    }
}

/// The import hook of an editable install has the absolute path of each module as a string literal.
fn add_finder_targets(scan: &mut Scan, finder: &Path) {
    let text = scan.read_text(finder);
    for literal in text.split(['\'', '"']).filter(|literal| literal.starts_with('/')) {
        let path = Path::new(literal.trim_end_matches("/__init__.py"));
        let name = path.file_name().and_then(|name| name.to_str());
        if let (Some(directory), Some(name)) = (path.parent(), name) {
            python_modules::add_entry(scan, directory, name);
            python_modules::add_entry(scan, directory, &format!("{name}.py"));
        }
    }
}
