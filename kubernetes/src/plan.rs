//! Decides what to do about the difference between the pods that are wanted and those that there are.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tusk_pps::runner::{Ending, News};

use crate::{
    admission::PodVariants,
    condition::{Condition, Seen},
};

const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

const NODE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Wanted {
    pub pod: Arc<PodVariants>,
    pub news: Option<News>,
    /// What `news` was last told.
    pub condition: Condition,
    /// The last warning about it.
    warning: Option<String>,
    /// Since when it is bound to a node that has not answered for it.
    unanswered: Option<Instant>,
}

/// How the last call for a step went.
#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Done,
    Failed { count: u32, retry_at: Instant },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Makes the Secret hold the tokens, or deletes it if there are none.
    SaveTokens,
    Delete(String),
    Create(String),
}

#[derive(Default)]
pub struct State {
    pub wanted: BTreeMap<String, Wanted>,
    pub seen: BTreeMap<String, Seen>,
    pub tokens: BTreeMap<String, String>,
    /// Steps that were taken, and whose effect the watch has not shown yet.
    pub calls: BTreeMap<Step, Call>,
    /// Set once every pipeline has adopted its pods, and cleared when the server stops.
    pub is_in_charge: bool,
    /// Nodes on which a worker fell silent, and when.
    pub suspects: BTreeMap<String, Instant>,
}

/// The steps to take now, and when a step that failed is due again.
pub fn decide(state: &State, now: Instant) -> (Vec<Step>, Option<Instant>) {
    if !state.is_in_charge {
        return (Vec::new(), None);
    }
    let unwanted = state
        .seen
        .keys()
        .filter(|name| !state.wanted.contains_key(*name))
        .cloned()
        .map(Step::Delete);
    let has_ended = |wanted: &Wanted| matches!(wanted.condition, Condition::Ended(_));
    let missing = state
        .wanted
        .iter()
        .filter(|(name, wanted)| !state.seen.contains_key(*name) && !has_ended(wanted));
    let (mut due, mut next) = (Vec::new(), None::<Instant>);
    for step in [Step::SaveTokens]
        .into_iter()
        .chain(unwanted)
        .chain(missing.map(|(name, _)| Step::Create(name.clone())))
    {
        match state.calls.get(&step) {
            Some(Call::Done) => {}
            Some(&Call::Failed { retry_at, .. }) if retry_at > now => {
                next = Some(next.map_or(retry_at, |next| next.min(retry_at)))
            }
            _ => due.push(step),
        }
    }
    (due, next)
}

impl State {
    pub fn want(&mut self, name: &str, pod: Arc<PodVariants>, news: Option<News>) -> &mut Wanted {
        self.wanted.entry(name.into()).or_insert(Wanted {
            pod,
            news,
            condition: Condition::Starting,
            warning: None,
            unanswered: None,
        })
    }

    pub fn unwant(&mut self, name: &str) {
        self.wanted.remove(name);
        self.calls.remove(&Step::Create(name.into()));
    }

    pub fn note_call(&mut self, step: Step, outcome: Result<(), String>, now: Instant) {
        let is_awaited = match &step {
            Step::SaveTokens => true,
            Step::Delete(name) => self.seen.contains_key(name),
            Step::Create(name) => self.wanted.contains_key(name) && !self.seen.contains_key(name),
        };
        if !is_awaited {
            return;
        }
        let call = match (&outcome, self.calls.get(&step)) {
            (Ok(()), _) => Call::Done,
            (Err(_), before) => {
                let count =
                    if let Some(Call::Failed { count, .. }) = before { count + 1 } else { 0 };
                Call::Failed {
                    count,
                    retry_at: now
                        + MAX_RETRY_DELAY
                            .min(Duration::from_millis(500) * 2u32.saturating_pow(count)),
                }
            }
        };
        if let Step::Create(name) = &step {
            self.tell(name, outcome.err().map_or(Condition::Starting, Condition::HeldUp));
        }
        self.calls.insert(step, call);
    }

    /// `None` says that the pod is gone.
    pub fn observe(&mut self, name: &str, pod: Option<Seen>) {
        let warning = self.wanted.get(name).and_then(|wanted| wanted.warning.clone());
        let condition = match (&pod, warning) {
            (None, _) => Condition::Ended(Ending::Removed),
            (
                Some(Seen { condition: Condition::Starting, has_sandbox: false, .. }),
                Some(warning),
            ) => Condition::HeldUp(warning),
            (Some(pod), _) => pod.condition.clone(),
        };
        self.tell(name, condition);
        self.calls.remove(&Step::Create(name.into()));
        match pod {
            Some(pod) => _ = self.seen.insert(name.into(), pod),
            None => {
                self.seen.remove(name);
                self.calls.remove(&Step::Delete(name.into()));
            }
        }
    }

    /// Gives up the pods that were placed on a node that is down, which Kubernetes would take minutes
    /// to do. Returns when the next would be due.
    pub fn abandon_unanswered(&mut self, now: Instant) -> Option<Instant> {
        let mut overdue = Vec::new();
        for (name, wanted) in &mut self.wanted {
            let node = self
                .seen
                .get(name)
                .filter(|pod| !pod.is_taken_on && wanted.condition == Condition::Starting)
                .and_then(|pod| pod.node.clone());
            wanted.unanswered = node.is_some().then(|| wanted.unanswered.unwrap_or(now));
            overdue.extend(
                node.filter(|_| {
                    wanted.unanswered.take_if(|since| *since + NODE_PATIENCE <= now).is_some()
                })
                .map(|node| (name.clone(), node)),
            );
        }
        for (name, node) in overdue {
            self.tell(
                &name,
                Condition::Ended(Ending::Crashed(format!("the node {node} does not answer"))),
            );
            self.suspects.insert(node, now);
        }
        self.wanted
            .values()
            .filter_map(|wanted| wanted.unanswered)
            .min()
            .map(|since| since + NODE_PATIENCE)
    }

    /// A warning is shown for as long as the pod has got no further than its sandbox.
    pub fn warn(&mut self, name: &str, warning: String) {
        if let Some(wanted) = self.wanted.get_mut(name) {
            wanted.warning = Some(warning);
            self.seen.get(name).cloned().into_iter().for_each(|pod| self.observe(name, Some(pod)));
        }
    }

    /// Takes in a new list. Anything may have happened since the last, so every open step is taken again.
    pub fn observe_all(&mut self, pods: BTreeMap<String, Seen>) {
        let gone: Vec<_> =
            self.seen.keys().filter(|name| !pods.contains_key(*name)).cloned().collect();
        gone.iter().for_each(|name| self.observe(name, None));
        pods.into_iter().for_each(|(name, pod)| self.observe(&name, Some(pod)));
        self.calls.clear();
    }

    fn tell(&mut self, name: &str, condition: Condition) {
        let is_news = |wanted: &&mut Wanted| {
            wanted.condition != condition && !matches!(wanted.condition, Condition::Ended(_))
        };
        let Some(wanted) = self.wanted.get_mut(name).filter(is_news) else { return };
        match (&wanted.news, &condition) {
            (Some(news), Condition::Ended(ending)) => news.ended(name, ending.clone()),
            (Some(news), Condition::HeldUp(why)) => news.held_up(name, Some(why.clone())),
            (Some(news), _) => news.held_up(name, None),
            (None, _) => {}
        }
        wanted.condition = condition;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(state: &State, now: Instant) -> String {
        format!("{:?}", decide(state, now).0).replace('"', "")
    }

    fn state(wanted: &[&str], seen: &[&str]) -> State {
        let mut state = State { is_in_charge: true, ..State::default() };
        wanted.iter().for_each(|name| _ = state.want(name, Arc::default(), None));
        seen.iter().for_each(|name| state.observe(name, Some(Seen::default())));
        state.note_call(Step::SaveTokens, Ok(()), Instant::now());
        state
    }

    #[test]
    fn only_the_difference_is_acted_on_and_only_once() {
        let (mut state, now) = (state(&["kept", "new"], &["kept", "old"]), Instant::now());
        assert_eq!(steps(&state, now), "[Delete(old), Create(new)]");
        decide(&state, now).0.into_iter().for_each(|step| state.note_call(step, Ok(()), now));
        assert_eq!(decide(&state, now), (Vec::new(), None));
        state.observe("new", Some(Seen::default()));
        state.observe("old", None);
        assert_eq!((steps(&state, now).as_str(), state.calls.len()), ("[]", 1));
    }

    #[test]
    fn nothing_is_deleted_before_pipelines_have_adopted_their_pods() {
        let state = State { is_in_charge: false, ..state(&[], &["a"]) };
        assert_eq!(steps(&state, Instant::now()), "[]");
    }

    #[test]
    fn a_failed_call_is_shown_and_made_again_later() {
        let (mut state, now) = (state(&["a"], &[]), Instant::now());
        state.note_call(Step::Create("a".into()), Err("quota".into()), now);
        assert_eq!(state.wanted["a"].condition, Condition::HeldUp("quota".into()));
        let (due, later) = decide(&state, now);
        assert!(due.is_empty());
        assert_eq!(steps(&state, later.unwrap()), "[Create(a)]");
    }

    #[test]
    fn a_pod_that_was_removed_does_not_come_back_under_its_name() {
        let mut state = state(&["a"], &["a"]);
        state.observe_all(BTreeMap::new());
        assert_eq!(state.wanted["a"].condition, Condition::Ended(Ending::Removed));
        assert_eq!(steps(&state, Instant::now()), "[SaveTokens]");
    }

    #[test]
    fn a_pod_that_its_node_never_takes_on_is_given_up() {
        let (mut state, now) = (state(&["a", "b"], &[]), Instant::now());
        for (name, is_taken_on) in [("a", false), ("b", true)] {
            state.observe(
                name,
                Some(Seen { node: Some(name.into()), is_taken_on, ..Seen::default() }),
            );
        }
        let due = state.abandon_unanswered(now).unwrap();
        assert!(state.suspects.is_empty());
        assert_eq!(state.abandon_unanswered(due), None);
        assert!(matches!(state.wanted["a"].condition, Condition::Ended(_)));
        assert_eq!((&state.wanted["b"].condition, state.suspects.len()), (&Condition::Starting, 1));
    }

    #[test]
    fn a_pod_that_appears_after_it_was_given_up_is_deleted() {
        let (mut state, now) = (state(&["a"], &[]), Instant::now());
        state.unwant("a");
        state.note_call(Step::Create("a".into()), Err("timed out".into()), now);
        state.observe("a", Some(Seen::default()));
        assert_eq!(steps(&state, now), "[Delete(a)]");
    }
}
