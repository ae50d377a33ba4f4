//! Collects the top-level Python modules that a pipeline's code may import.

use std::collections::BTreeSet;

use super::shell::is_identifier;

/// Code that contains one of these may load a module that no `import` statement names.
const DYNAMIC_IMPORT_MARKERS: [&str; 22] = [
    "importlib",
    "__import__",
    "pkgutil",
    "runpy",
    "sys.path",
    "exec(",
    "subprocess",
    "os.system",
    "pickle",
    "dill",
    "joblib",
    "torch.load",
    "mlflow",
    "hydra",
    "dictConfig",
    "fileConfig",
    "django",
    "pytest",
    "unittest",
    "papermill",
    "nbconvert",
    ".ipynb",
];
/// Python imports these when it starts.
const STARTUP_MODULES: [&str; 2] = ["sitecustomize", "usercustomize"];

#[derive(Default)]
pub struct ImportSet {
    modules: BTreeSet<String>,
    has_entry_point: bool,
    has_dynamic_import: bool,
}

impl ImportSet {
    /// Adds the imports of Python `code` that the command runs.
    pub fn add_entry_point(&mut self, code: &str) {
        self.has_entry_point = true;
        self.add_source(code);
    }

    /// Adds the imports of the source `code` of a module.
    pub fn add_source(&mut self, code: &str) {
        self.modules.extend(list_imports(code));
        self.has_dynamic_import |= DYNAMIC_IMPORT_MARKERS.iter().any(|text| code.contains(text));
    }

    /// Adds a `word` of a command, which may be code or name a module, as in `--app=tasks:main`.
    pub fn add_command_word(&mut self, word: &str) {
        self.add_source(word);
        let value = word.rsplit('=').next().unwrap_or(word);
        let module = value.split(['.', ':', ',']).next().unwrap_or(value);
        // `in` is a keyword of both Python and the shell, and a usual name of an input directory.
        if is_identifier(module) && module != "in" {
            self.modules.insert(module.into());
        }
    }

    pub fn contains(&self, module: &str) -> bool {
        self.modules.contains(module) || STARTUP_MODULES.contains(&module)
    }

    /// Returns whether the code's entry point is known, and shows no sign of a dynamic import.
    pub fn is_complete(&self) -> bool {
        self.has_entry_point && !self.has_dynamic_import
    }
}

/// Returns the top-level modules in the `import` statements of `code`.
pub fn list_imports(code: &str) -> Vec<String> {
    let code = code.trim_start_matches('\u{feff}').replace("\\\r\n", " ").replace("\\\n", " ");
    let mut modules = Vec::new();
    for statement in code.split(['\n', ';', ':']).map(str::trim) {
        let targets = statement.strip_prefix("import ").or(statement.strip_prefix("from "));
        for target in targets.unwrap_or_default().split(',') {
            let module = target.trim().split(['.', ' ', '#']).next().unwrap_or_default();
            if is_identifier(module) {
                modules.push(module.to_owned());
            }
        }
    }
    modules
}

#[test]
fn imports_are_listed_by_their_top_level_module() {
    let code = "import a.b, c as d\r\nif x: from e.f import g\nfrom . import h\nimportant = 1";
    assert_eq!(list_imports(code), ["a", "c", "e"]);
}
