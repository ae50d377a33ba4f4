use super::{File, Item, Tree};
use crate::{
    Result,
    blobs::Writer,
    map::{self, Editor},
};

type OnClash<'a> = &'a mut dyn FnMut(String) -> Result<()>;

/// Builds a new tree from an old one and changes in path order.
pub struct TreeEditor<'a> {
    writer: &'a Writer,
    /// The path of the innermost open directory.
    path: String,
    open: Vec<Directory<'a>>,
    on_clash: Option<OnClash<'a>>,
}

struct Directory<'a> {
    old: Tree,
    editor: Editor<'a>,
    parent_path_len: usize,
}

impl<'a> TreeEditor<'a> {
    pub fn new(writer: &'a Writer, base: Tree) -> Result<Self> {
        let root = Directory { old: base, editor: Editor::new(writer, base)?, parent_path_len: 0 };
        Ok(Self { writer, path: "/".into(), open: vec![root], on_clash: None })
    }

    /// Reports each path that the edit makes both a file and a directory. The tree holds both.
    pub fn on_clash(mut self, report: OnClash<'a>) -> Self {
        self.on_clash = Some(report);
        self
    }

    fn innermost(&mut self) -> &mut Editor<'a> {
        &mut self.open.last_mut().expect("the root stays open").editor
    }

    /// Replaces the file at a clean path with what `change` makes of it.
    pub fn update(
        &mut self,
        path: &str,
        change: impl FnOnce(Option<File>) -> Result<Option<File>>,
    ) -> Result<()> {
        let old = self.take(path)?.and_then(Item::file);
        self.fill(change(old)?.map(Item::File))
    }

    pub fn set(&mut self, path: &str, file: Option<File>) -> Result<()> {
        self.update(path, |_| Ok(file))
    }

    /// Replaces a whole directory other than the root. `path` ends in `/`.
    pub fn set_directory(&mut self, path: &str, tree: Tree) -> Result<()> {
        self.take(path)?;
        self.fill(Item::of_tree(tree))
    }

    fn take(&mut self, path: &str) -> Result<Option<Item>> {
        while self.open.len() > 1 && !path.starts_with(&self.path) {
            self.close()?;
        }
        let mut keys = path[self.path.len()..].split_inclusive('/').peekable();
        while let Some(key) = keys.next() {
            let old: Option<Item> =
                self.innermost().take(key.as_bytes())?.map(|row| row.decode()).transpose()?;
            if keys.peek().is_none() {
                return Ok(old);
            }
            let old = old.map(Item::tree).unwrap_or_default();
            let editor = Editor::new(self.writer, old)?;
            self.open.push(Directory { old, editor, parent_path_len: self.path.len() });
            self.path.push_str(key);
        }
        unreachable!("a path has a name after its directory")
    }

    fn fill(&mut self, item: Option<Item>) -> Result<()> {
        item.map_or(Ok(()), |item| self.innermost().fill(&item, item.size()))
    }

    fn close(&mut self) -> Result<Tree> {
        let Directory { old, editor, parent_path_len } =
            self.open.pop().expect("a directory is open");
        let new = editor.finish()?;
        self.report_clashes(old, new)?;
        self.path.truncate(parent_path_len);
        if !self.open.is_empty() {
            self.fill(Item::of_tree(new))?;
        }
        Ok(new)
    }

    fn report_clashes(&mut self, old: Tree, new: Tree) -> Result<()> {
        let Some(report) = &mut self.on_clash else { return Ok(()) };
        let has =
            |map, key: &[u8]| Ok::<_, crate::Error>(map::get(self.writer, map, key)?.is_some());
        for change in map::diff(self.writer, old, new, b"") {
            let change = change?;
            let key = &change.key()[..];
            let name = key.strip_suffix(b"/").unwrap_or(key);
            let clashes = if change.old.is_some() {
                false
            } else if name.len() < key.len() {
                has(new, name)?
            } else {
                // A directory that is new as well is found by the branch above.
                let twin = [name, b"/"].concat();
                has(old, &twin)? && has(new, &twin)?
            };
            if clashes {
                report(format!("{}{}", self.path, String::from_utf8_lossy(name)))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Tree> {
        while self.open.len() > 1 {
            self.close()?;
        }
        self.close()
    }
}
