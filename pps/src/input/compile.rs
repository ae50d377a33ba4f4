//! Checks a spec's `input`, and builds its operator tree.

use std::collections::BTreeSet;

use tusk_pfs::{DEFAULT_PROJECT, RepoKey, Schedule, Trigger, check_name, glob::Glob};
use tusk_proto::{
    USER_REPO,
    pps::{CreatePipelineRequest, CronInput, Input, PfsInput},
};

use super::{Combinator, Inputs, Leaf, Mode, Node};
use crate::spec::SpecError;

const MAX_LEAVES: usize = 1024;
const NO_INPUT: &str = "no input set; add one, as in `input: {pfs: {repo: NAME, glob: /*}}`";

struct Compiler<'a> {
    project: &'a str,
    pipeline: &'a str,
    leaves: Vec<Leaf>,
}

impl Inputs {
    pub fn compile(spec: &CreatePipelineRequest) -> Result<Self, SpecError> {
        let (project, pipeline) = spec
            .pipeline
            .as_ref()
            .map_or((DEFAULT_PROJECT, ""), |pipeline| (pipeline.project_name(), &pipeline.name));
        let mut compiler = Compiler { project, pipeline, leaves: Vec::new() };
        let mut complete = spec.input.clone().unwrap_or_default();
        let root = match spec.spout {
            Some(_) => Node::Combined(Combinator::Union, Vec::new()),
            None => compiler.node(&mut complete, "input")?.0,
        };
        Ok(Self { leaves: compiler.leaves, root, complete })
    }
}

/// The name that an arm is sorted by. It decides datum IDs, so it is the name as written, or none.
fn sort_name(input: &Input) -> String {
    input.pfs.as_ref().map_or_else(
        || input.arms().map(sort_name).min().unwrap_or_default(),
        |pfs| pfs.name.clone(),
    )
}

impl Compiler<'_> {
    /// Also returns the names that the node's datums can have.
    fn node(
        &mut self,
        input: &mut Input,
        key: &str,
    ) -> Result<(Node, BTreeSet<String>), SpecError> {
        let Input { pfs, cron, cross, union, join, group } = input;
        let lists = [
            (Combinator::Cross, "cross", cross),
            (Combinator::Union, "union", union),
            (Combinator::Join, "join", join),
            (Combinator::Group, "group", group),
        ];
        let mut lists = lists.into_iter().filter(|(.., arms)| !arms.is_empty());
        let (combinator, word, arms) = match (pfs, cron, lists.next(), lists.next()) {
            (Some(pfs), None, None, _) => {
                return Ok((self.leaf(pfs, &format!("{key}.pfs"))?, [pfs.name.clone()].into()));
            }
            (None, Some(cron), None, _) => {
                return Ok((self.cron(cron, &format!("{key}.cron"))?, [cron.name.clone()].into()));
            }
            (None, None, Some(list), None) => list,
            (None, None, None, _) => return Err(SpecError::new(key, NO_INPUT)),
            _ => {
                return Err(SpecError::new(
                    key,
                    "multiple input types set; nest them under `cross` or `union`",
                ));
            }
        };

        let mut sorted: Vec<_> = arms.drain(..).enumerate().collect();
        sorted.sort_by_cached_key(|(_, arm)| sort_name(arm));
        let (mut nodes, mut names) = (Vec::new(), BTreeSet::new());
        for (index, mut arm) in sorted {
            let key = format!("{key}.{word}[{index}]");
            let first_leaf = self.leaves.len();
            let (node, arm_names) = self.node(&mut arm, &key)?;
            if combinator != Combinator::Cross
                && self.leaves[first_leaf..].iter().any(|leaf| leaf.mode == Mode::Bucket)
            {
                return Err(SpecError::new(
                    &key,
                    format!("an `s3` input cannot be in a `{word}`; `cross` it with that"),
                ));
            }
            if let Some(name) =
                names.intersection(&arm_names).next().filter(|_| combinator != Combinator::Union)
            {
                return Err(SpecError::new(
                    &key,
                    format!(
                        "name \"{name}\" was used more than once; give this input another `name`"
                    ),
                ));
            }
            names.extend(arm_names);
            nodes.push(node);
            arms.push(arm);
        }
        Ok((Node::Combined(combinator, nodes), names))
    }

    /// It is a `pfs` input with a datum for each tick.
    fn cron(&mut self, cron: &mut CronInput, key: &str) -> Result<Node, SpecError> {
        if cron.name.is_empty() {
            return Err(SpecError::new(&format!("{key}.name"), "input must specify a name"));
        }
        cron.spec.parse::<Schedule>().map_err(|why| SpecError::new(&format!("{key}.spec"), why))?;
        if cron.repo.is_empty() {
            cron.repo = format!("{}_{}", self.pipeline, cron.name);
        }
        let mut pfs = PfsInput {
            name: cron.name.clone(),
            project: cron.project.clone(),
            repo: cron.repo.clone(),
            glob: "/*".into(),
            ..PfsInput::default()
        };
        let node = self.leaf(&mut pfs, key)?;
        cron.project = pfs.project;
        self.leaves.last_mut().expect("it was just added").cron = Some(cron.clone());
        Ok(node)
    }

    /// Without a branch of its own, an input with a trigger reads one that is made for it.
    fn trigger(&self, pfs: &mut PfsInput) -> tusk_pfs::Result<Option<Trigger>> {
        let Some(trigger) = pfs.trigger.as_mut().filter(|trigger| **trigger != Default::default())
        else {
            return Ok(None);
        };
        if pfs.branch.is_empty() {
            let earlier = self
                .leaves
                .iter()
                .filter(|leaf| leaf.trigger.is_some() && leaf.branch.repo.name == pfs.repo)
                .count();
            pfs.branch = format!("{}-trigger-{}", self.pipeline, earlier + 1);
            if trigger.branch.is_empty() {
                trigger.branch = "master".into();
            }
        }
        let trigger = super::trigger(trigger.clone());
        trigger.check().map(|()| Some(trigger))
    }

    fn leaf(&mut self, pfs: &mut PfsInput, key: &str) -> Result<Node, SpecError> {
        let fault = |field: &str, why: &dyn std::fmt::Display| {
            SpecError::new(&format!("{key}.{field}"), why)
        };
        if self.leaves.len() == MAX_LEAVES {
            return Err(SpecError::new(
                key,
                format!("a pipeline can have at most {MAX_LEAVES} inputs"),
            ));
        }
        if pfs.repo.is_empty() {
            return Err(fault("repo", &"input must specify a repo"));
        }
        if pfs.glob.is_empty() {
            return Err(fault(
                "glob",
                &"input must specify a glob, such as `/*` for a datum per file or `/` for one in all",
            ));
        }
        let trigger = self.trigger(pfs).map_err(|why| fault("trigger", &why))?;
        for (value, default) in [
            (&mut pfs.name, &*pfs.repo),
            (&mut pfs.project, self.project),
            (&mut pfs.branch, "master"),
            (&mut pfs.repo_type, USER_REPO),
        ] {
            if value.is_empty() {
                *value = default.into();
            }
        }
        for (field, name) in [("repo", &pfs.repo), ("name", &pfs.name), ("branch", &pfs.branch)] {
            check_name(name).map_err(|why| fault(field, &why))?;
        }
        if ["out", "PFS", "PATH", "HOME", "TMPDIR", "TUSK_CACHE"].contains(&pfs.name.as_str()) {
            return Err(fault(
                "name",
                &format!("input cannot be named {}; give it another `name`", pfs.name),
            ));
        }
        if pfs.repo_type != USER_REPO {
            return Err(fault("repo_type", &"only `user` repos are supported as inputs"));
        }
        let glob = Glob::new(&pfs.glob).map_err(|why| fault("glob", &why))?;
        pfs.glob = glob.as_str().into();
        if pfs.s3 && (pfs.glob != "/" || pfs.lazy || pfs.empty_files) {
            return Err(fault(
                "s3",
                &"a bucket is the whole commit, so it needs the glob `/`, and neither `lazy` nor `empty_files`",
            ));
        }
        self.leaves.push(Leaf {
            name: pfs.name.clone(),
            branch: RepoKey::user(&pfs.project, &pfs.repo).branch(&pfs.branch),
            glob,
            join_on: pfs.join_on.clone(),
            group_by: pfs.group_by.clone(),
            outer_join: pfs.outer_join,
            mode: match (pfs.lazy, pfs.empty_files) {
                _ if pfs.s3 => Mode::Bucket,
                (true, _) => Mode::Lazy,
                (_, true) => Mode::Empty,
                _ => Mode::Whole,
            },
            is_reference: pfs.reference,
            is_followed: !pfs.propagation_spec.is_some_and(|spec| spec.never),
            trigger,
            cron: None,
        });
        Ok(Node::Leaf(self.leaves.len() as u16 - 1))
    }
}
