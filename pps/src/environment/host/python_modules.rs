//! Hashes Python source files that are not installed: those of an editable install, and those
//! that a script imports from its own directory.

use std::{mem::take, path::Path};

use super::{
    python_imports::list_imports,
    scan::{FileKind, Scan},
    shell::is_identifier,
};

/// A directory without `__init__.py` may be a namespace package, or may hold a project's data. It
/// is taken for data if it has more entries than this, or lies below more such directories.
const MAX_NAMESPACE_ENTRIES: usize = 1000;
const MAX_NAMESPACE_DEPTH: usize = 3;
/// Ends a loop of symbolic links.
const MAX_PATH_DEPTH: usize = 16;

fn is_module_file(name: &str) -> bool {
    [".py", ".so"].iter().any(|extension| name.ends_with(extension))
}

/// Packages that count only if something imports them.
const TEST_PACKAGES: [&str; 2] = ["test", "tests"];

/// Which directories' data files are added.
#[derive(Clone, Copy, PartialEq)]
enum DataScope {
    RegularPackages,
    /// Also namespace packages: directories that have a module but no `__init__.py`.
    AllPackages,
}

/// Adds what the code may import from the scan's source roots.
///
/// A root is often a whole project, with its inputs, outputs and unrelated scripts. A regular
/// package always counts, since a library may load it by name. Any other entry counts if it is
/// imported, or if the imports are not all known.
pub fn add_source_roots(scan: &mut Scan) {
    let mut pending_entries = Vec::new();
    for root in take(&mut scan.python_source_roots) {
        for name in scan.list_directory(&root, usize::MAX) {
            pending_entries.push((root.clone(), name));
        }
    }

    // Each entry that is added may import further ones.
    loop {
        let pending_count = pending_entries.len();
        pending_entries.retain(|(root, name)| {
            let module = name.split('.').next().unwrap_or(name);
            let is_used =
                scan.python_imports.contains(module) || is_library_package(scan, root, name);
            if is_used {
                add_entry(scan, root, name);
            }
            !is_used
        });
        if pending_entries.len() == pending_count {
            break;
        }
    }

    if !scan.python_imports.is_complete() {
        for (root, name) in pending_entries {
            add_path(scan, &root, &name, 0, DataScope::RegularPackages);
        }
    }
}

fn is_library_package(scan: &mut Scan, root: &Path, name: &str) -> bool {
    is_identifier(name)
        && !TEST_PACKAGES.contains(&name)
        && scan.observe_file(&root.join(name).join("__init__.py")).is_some()
}

/// Adds the entry `name` of the directory `root`, if it is a module or a package.
pub fn add_entry(scan: &mut Scan, root: &Path, name: &str) {
    add_path(scan, root, name, 0, DataScope::AllPackages);
}

/// `namespace_depth` counts the directories without `__init__.py` directly above `relative_path`.
fn add_path(
    scan: &mut Scan,
    root: &Path,
    relative_path: &str,
    namespace_depth: usize,
    data_scope: DataScope,
) {
    let path = root.join(relative_path);
    let name = relative_path.rsplit('/').next().unwrap_or(relative_path);
    if is_module_file(name) {
        scan.add_file(format!("Python module {relative_path}"), &path, FileKind::Program);
        if name.ends_with(".py") {
            let code = scan.read_text(&path);
            scan.python_imports.add_source(&code);
        }
        return;
    }
    let is_too_deep = relative_path.matches('/').count() > MAX_PATH_DEPTH;
    if !is_identifier(name) || name == "__pycache__" || is_too_deep || !path.is_dir() {
        return;
    }

    let is_package = path.join("__init__.py").exists();
    let max_count = if is_package { usize::MAX } else { MAX_NAMESPACE_ENTRIES };
    let names = scan.list_directory(&path, max_count);
    let is_environment = names.iter().any(|name| name == "pyvenv.cfg" || name == "conda-meta");
    let is_data = names.len() == max_count || namespace_depth >= MAX_NAMESPACE_DEPTH;
    if is_environment || (!is_package && is_data) {
        return;
    }
    let has_module = names.iter().any(|name| is_module_file(name));
    let has_data = is_package || (has_module && data_scope == DataScope::AllPackages);
    for name in names {
        let child = format!("{relative_path}/{name}");
        add_path(scan, root, &child, if is_package { 0 } else { namespace_depth + 1 }, data_scope);
        let is_generated =
            name.starts_with('.') || name.ends_with(".pyc") || name.ends_with(".log");
        if has_data && !is_module_file(&name) && !is_generated && path.join(&name).is_file() {
            scan.add_file(
                format!("Python package data {child}"),
                &path.join(&name),
                FileKind::Data,
            );
        }
    }
}

/// Adds the modules that the script at `path` imports from its own directory.
pub fn add_script_imports(scan: &mut Scan, path: &Path) {
    let Ok(script) = path.canonicalize() else { return };
    let code = scan.read_text(path);
    scan.python_imports.add_entry_point(&code);
    add_imports(scan, script.parent().unwrap_or(&script), &code);
}

/// Adds the modules in `root` that `code` imports, directly or through each other. Other scripts
/// in `root` are left out, since they may belong to other pipelines.
pub fn add_imports(scan: &mut Scan, root: &Path, code: &str) {
    let mut pending_modules = list_imports(code);
    while let Some(module) = pending_modules.pop() {
        let directory = root.join(&module);
        if !scan.mark_visited("import", &directory) {
            continue;
        }
        let file_name = format!("{module}.py");
        add_entry(scan, root, &file_name);
        pending_modules.extend(list_imports(&scan.read_text(&root.join(file_name))));

        if scan.is_directory(&directory) {
            add_entry(scan, root, &module);
            for name in scan.list_directory(&directory, MAX_NAMESPACE_ENTRIES) {
                if name.ends_with(".py") {
                    pending_modules.extend(list_imports(&scan.read_text(&directory.join(name))));
                }
            }
        }
    }
}
