//! Lists the files below a local directory, in the order in which a repo stores them.

use std::{
    fs::{self, DirEntry, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::{
    Error, Result,
    credential_paths::is_link_to_credential,
    ignore_rules::{ExcludedPaths, IgnoreRules, Selection},
    tool_state::is_tool_state_directory,
};

pub struct LocalFile {
    /// From the folder, with no leading slash.
    pub relative: String,
    /// Of the link's target, if it is a link.
    pub metadata: Metadata,
}

pub fn is_executable(metadata: &Metadata) -> bool {
    metadata.mode() & 0o100 != 0
}

type Identity = (u64, u64);

fn identity(metadata: &Metadata) -> Identity {
    (metadata.dev(), metadata.ino())
}

/// Is given the canonical path of a directory.
type DirectoryPredicate = Box<dyn Fn(&Path) -> bool + Send + Sync>;

struct Level {
    prefix: String,
    identity: Identity,
    /// Last first. A directory's name ends in `/`.
    entries: Vec<(String, DirEntry)>,
}

impl Level {
    fn read(root: &Path, prefix: String, metadata: &Metadata) -> Result<Self> {
        let directory = root.join(&prefix);
        let mut entries = Vec::new();
        for entry in fs::read_dir(&directory).map_err(Error::reading(&directory))? {
            let entry = entry.map_err(Error::reading(&directory))?;
            let file_type = entry.file_type().map_err(Error::reading(&directory))?;
            // A name that is not UTF-8 is an error only if the entry is not excluded.
            let name = entry.file_name().into_string();
            let mut name = name.unwrap_or_else(|name| name.to_string_lossy().into());
            if file_type.is_dir() || (file_type.is_symlink() && entry.path().is_dir()) {
                name.push('/');
            }
            entries.push((name, entry));
        }
        entries.sort_unstable_by(|(a, _), (b, _)| b.cmp(a));
        Ok(Self { prefix, identity: identity(metadata), entries })
    }

    fn has_entry(&self, name: &str) -> bool {
        self.entries.binary_search_by(|(other, _)| name.cmp(other)).is_ok()
    }
}

/// The part of a walk that selects what is uploaded.
struct UploadFilter {
    rules: IgnoreRules,
    canonical_root: PathBuf,
    /// The client's config file, which holds tokens and can have any name.
    config_file: Option<Identity>,
    is_excluded_directory: DirectoryPredicate,
}

impl UploadFilter {
    fn excludes_link(&self, relative_path: &str) -> bool {
        let link = self.canonical_root.join(relative_path.trim_end_matches('/'));
        is_link_to_credential(&link, &self.canonical_root)
    }

    fn excludes_directory(&self, level: &Level) -> bool {
        let path = self.canonical_root.join(level.prefix.trim_end_matches('/'));
        is_tool_state_directory(|name| level.has_entry(name)) || (self.is_excluded_directory)(&path)
    }
}

pub struct Walk {
    pub root: PathBuf,
    /// What the ignore rules have excluded so far.
    pub excluded: ExcludedPaths,
    stack: Vec<Level>,
    left_out: Vec<Identity>,
    /// `None` for a datum's output.
    filter: Option<UploadFilter>,
}

impl Walk {
    /// Lists the files to upload. A link to a file stands for the file. A link to a directory, a
    /// pipe or a device is an error unless `rules` exclude it. `root` itself is never excluded.
    pub fn new(root: &Path, mut rules: IgnoreRules) -> Result<Self> {
        let canonical_root = root.canonicalize().map_err(Error::reading(root))?;
        rules.load_parent_files(&canonical_root)?;
        let config_metadata = crate::config::path().ok().and_then(|path| fs::metadata(path).ok());
        let filter = UploadFilter {
            rules,
            canonical_root,
            config_file: config_metadata.as_ref().map(identity),
            is_excluded_directory: Box::new(|_| false),
        };
        Self::start(root, Some(filter))
    }

    /// For a datum's output: nothing is excluded, links to folders are followed too, and pipes count
    /// as files.
    pub fn of_output(root: &Path) -> Result<Self> {
        Self::start(root, None)
    }

    fn start(root: &Path, filter: Option<UploadFilter>) -> Result<Self> {
        let mut walk = Self {
            root: root.into(),
            excluded: ExcludedPaths::default(),
            stack: Vec::new(),
            left_out: Vec::new(),
            filter,
        };
        let metadata = fs::metadata(root).map_err(Error::reading(root))?;
        walk.push_level(Level::read(root, String::new(), &metadata)?)?;
        Ok(walk)
    }

    /// Skips these folders, by whatever name they are reached, and whatever the rules say.
    pub fn leaving_out(mut self, folders: &[PathBuf]) -> Self {
        self.left_out.extend(
            folders
                .iter()
                .filter_map(|folder| fs::metadata(folder).ok())
                .map(|found| identity(&found)),
        );
        self
    }

    /// Treats the directories whose canonical path satisfies `predicate` like tool state: they are
    /// excluded and reported, unless a pattern includes them.
    pub(crate) fn exclude_directories(
        mut self,
        predicate: impl Fn(&Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        if let Some(filter) = &mut self.filter {
            filter.is_excluded_directory = Box::new(predicate);
        }
        self
    }

    fn push_level(&mut self, level: Level) -> Result<()> {
        let directory = self.root.join(&level.prefix);
        if self.stack.iter().any(|parent| parent.identity == level.identity) {
            return Err(Error::Invalid(format!(
                "the link {} leads back to a folder above it",
                directory.display()
            )));
        }
        if let Some(filter) = &mut self.filter {
            filter
                .rules
                .enter_directory(&directory, &level.prefix, |name| level.has_entry(name))?;
        }
        self.stack.push(level);
        Ok(())
    }

    fn find_next_file(&mut self) -> Result<Option<LocalFile>> {
        while let Some(level) = self.stack.last_mut() {
            let Some((name, entry)) = level.entries.pop() else {
                if let Some(filter) = &mut self.filter {
                    filter.rules.leave_directory(&level.prefix);
                }
                self.stack.pop();
                continue;
            };
            let relative = [level.prefix.as_str(), &name].concat();
            if let Some(file) = self.visit_entry(relative, &entry)? {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    /// Returns `entry` if it is a file to list, and enters it if it is a directory to list.
    fn visit_entry(&mut self, relative: String, entry: &DirEntry) -> Result<Option<LocalFile>> {
        let selection = match &self.filter {
            Some(filter) => filter.rules.select(&relative),
            None => Selection::Included,
        };
        if selection == Selection::Excluded {
            let is_left_out = relative.ends_with('/')
                && fs::metadata(entry.path()).is_ok_and(|metadata| self.is_left_out(&metadata));
            if !is_left_out {
                self.excluded.record(&relative);
            }
            return Ok(None);
        }
        if relative.contains(char::REPLACEMENT_CHARACTER) && entry.file_name().to_str().is_none() {
            let path = entry.path();
            return Err(Error::Invalid(format!("the name of {path:?} is not UTF-8; rename it")));
        }

        let refuse = |reason: &str| Error::Invalid(format!("{} {reason}", entry.path().display()));
        let mut metadata =
            entry.metadata().map_err(|error| Error::reading_listed(&entry.path())(error))?;
        let is_link = metadata.is_symlink();
        let default_filter = self.filter.as_ref().filter(|_| selection == Selection::Unmatched);
        if is_link {
            if default_filter.is_some_and(|filter| filter.excludes_link(&relative)) {
                self.excluded.record(&relative);
                return Ok(None);
            }
            metadata = fs::metadata(entry.path())
                .map_err(|error| refuse(&format!("is a link that cannot be followed: {error}")))?;
        }
        if metadata.is_dir() != relative.ends_with('/') {
            return Err(Error::Changed { path: entry.path() });
        }

        let is_output = self.filter.is_none();
        if default_filter.is_some_and(|filter| filter.config_file == Some(identity(&metadata))) {
            self.excluded.record(&relative);
            return Ok(None);
        }
        if metadata.is_file() || (is_output && metadata.file_type().is_fifo()) {
            return Ok(Some(LocalFile { relative, metadata }));
        }
        if !metadata.is_dir() {
            return Err(refuse("is neither a file nor a folder; move it away"));
        }

        if self.is_left_out(&metadata) {
            return Ok(None);
        }

        let level = Level::read(&self.root, relative, &metadata)?;
        if default_filter.is_some_and(|filter| filter.excludes_directory(&level)) {
            self.excluded.record(&level.prefix);
        } else if is_link && !is_output {
            return Err(refuse(
                "is a link to a folder; put its target separately, or remove or exclude the link",
            ));
        } else {
            self.push_level(level)?;
        }
        Ok(None)
    }

    fn is_left_out(&self, directory: &Metadata) -> bool {
        self.left_out.contains(&identity(directory))
    }
}

impl Iterator for Walk {
    type Item = Result<LocalFile>;

    fn next(&mut self) -> Option<Self::Item> {
        self.find_next_file().transpose()
    }
}
