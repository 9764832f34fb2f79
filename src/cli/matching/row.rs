//! One workload's verdict on every node.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
};

use super::scene::Scene;
use crate::{
    config::Settings,
    model::{node::Node, pod::Pod, taint::Taint},
    placement::{
        self, Judge, Judgement, Neighbours, Rejection, Verdict, advice,
        explain::Explainer,
        score::{self, Score},
    },
};

/// How many workloads are judged together. A fleet's labels do not fit the CPU's cache, and a few nodes' do.
const BATCH: usize = 16;
/// How many nodes those are. Their outcomes in one row lie side by side in memory, which makes the
/// row quick to read and to free.
const NODES_AT_ONCE: usize = 128;

pub struct Matcher<'a> {
    pub scene: &'a Scene,
    pub explainer: Explainer<'a>,
    judge: Judge<'a>,
    dedications: BTreeMap<&'a Taint, &'a Node>,
    /// By the index of a workload, for those that have been judged.
    summaries: RefCell<HashMap<usize, Summary>>,
}

/// What outlives a row.
struct Summary {
    best_verdict: Verdict,
    advice: Vec<String>,
}

pub struct Row<'a> {
    pub pod: &'a Pod,
    /// On any node.
    pub not_checked: Vec<String>,
    /// In the order of the nodes.
    pub outcomes: Vec<Outcome<'a>>,
    pub advice: Vec<String>,
}

pub struct Outcome<'a> {
    pub node: &'a Node,
    pub verdict: Verdict,
    pub judgement: Judgement<'a>,
    /// For a manifest beside a cluster: what keeps it off at the moment, and may pass.
    pub obstacles_now: Vec<Rejection<'a>>,
    pub score: Option<Score>,
}

impl<'a> Matcher<'a> {
    pub fn new(scene: &'a Scene, settings: &[Settings]) -> Self {
        let explainer = Explainer::new(&scene.nodes, settings);
        Self {
            scene,
            judge: Judge::new(&scene.catalog, &scene.nodes),
            dedications: advice::dedications(&scene.nodes, &explainer),
            explainer,
            summaries: RefCell::default(),
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'a>> {
        let firsts = (0..self.scene.pods.len()).step_by(BATCH);
        firsts.flat_map(|first| self.batch(first))
    }

    /// Of each workload's best verdict.
    pub fn worst_verdict(&self) -> Verdict {
        let best = |index| self.with_summary(index, |summary| summary.best_verdict);
        (0..self.scene.pods.len())
            .map(best)
            .max()
            .unwrap_or(Verdict::Fits)
    }

    /// Each line starts with the name of its workload.
    pub fn workload_advice(&self) -> impl Iterator<Item = String> {
        self.scene.pods.iter().enumerate().flat_map(|(index, pod)| {
            let lines = self.with_summary(index, |summary| summary.advice.clone());
            lines
                .into_iter()
                .map(|line| format!("{}: {line}", pod.workload))
        })
    }

    /// About the fleet. Whoever asks about one Pending pod is spared it.
    pub fn general_advice(&self) -> impl Iterator<Item = String> {
        let Scene {
            pods,
            nodes,
            occupancy,
            live,
            ..
        } = self.scene;
        let nodes = if live.is_some() { &[][..] } else { nodes };
        let mut lines = advice::idle_nodes(pods, nodes, &self.explainer);
        for node in nodes {
            let running = occupancy.iter().flat_map(|it| it.pods_on(node));
            lines.extend(running.filter_map(|pod| advice::outdated(pod, node)));
        }
        lines.into_iter()
    }

    /// A workload whose row was never written, as when the pipe has closed, is judged now.
    fn with_summary<T>(&self, index: usize, read: impl Fn(&Summary) -> T) -> T {
        if !self.summaries.borrow().contains_key(&index) {
            self.batch(index);
        }
        read(&self.summaries.borrow()[&index])
    }

    /// The rows of the workloads from the one at `first` on.
    fn batch(&self, first: usize) -> Vec<Row<'a>> {
        let Scene {
            pods,
            nodes,
            catalog,
            occupancy,
            ..
        } = self.scene;
        let start = |pod| {
            let row = Row {
                pod,
                not_checked: placement::not_checked(pod, catalog, occupancy.is_some()),
                outcomes: Vec::with_capacity(nodes.len()),
                advice: Vec::new(),
            };
            (
                row,
                occupancy.as_ref().map(|it| Neighbours::of(pod, nodes, it)),
            )
        };
        let mut rows = Vec::from_iter(pods[first..].iter().take(BATCH).map(start));
        for some_nodes in nodes.chunks(NODES_AT_ONCE) {
            for (row, neighbours) in &mut rows {
                let judge =
                    |node| self.outcome(row.pod, node, neighbours.as_ref(), &row.not_checked);
                row.outcomes.extend(some_nodes.iter().map(judge));
            }
        }
        let numbered = rows.into_iter().zip(first..);
        numbered
            .map(|((row, _), index)| self.finished(row, index))
            .collect()
    }

    /// Adds what depends on all of the row's outcomes together.
    fn finished(&self, row: Row<'a>, index: usize) -> Row<'a> {
        let Row {
            pod,
            not_checked,
            mut outcomes,
            ..
        } = row;
        spread_scheduler_error(&mut outcomes);

        let mut open = Vec::from_iter(outcomes.iter_mut().filter(|it| it.verdict != Verdict::No));
        let open_nodes = Vec::from_iter(open.iter().map(|outcome| outcome.node));
        for (outcome, score) in open.iter_mut().zip(score::scores(pod, &open_nodes)) {
            outcome.score = Some(score);
        }

        let advice = advice::for_workload(pod, &self.dedications, &open_nodes);
        let summary = Summary {
            best_verdict: open
                .iter()
                .map(|it| it.verdict)
                .min()
                .unwrap_or(Verdict::No),
            advice: advice.clone(),
        };
        self.summaries.borrow_mut().insert(index, summary);
        Row {
            pod,
            not_checked,
            outcomes,
            advice,
        }
    }

    fn outcome(
        &self,
        pod: &'a Pod,
        node: &'a Node,
        neighbours: Option<&Neighbours<'a>>,
        not_checked: &[String],
    ) -> Outcome<'a> {
        let mut judgement = match neighbours {
            Some(neighbours) if self.scene.live.is_some() => neighbours.judge(&self.judge, node),
            _ => self.judge.judge(pod, node),
        };
        let mut obstacles_now = Vec::new();
        if let Some(neighbours) = neighbours.filter(|_| self.scene.live.is_none())
            && (judgement.rejections.is_empty() || judgement.scheduler_error().is_some())
        {
            // Which devices a selector is tried on, and so whether it fails, depends on those in use.
            judgement = neighbours.judge(&self.judge, node);
            if judgement.scheduler_error().is_none() {
                obstacles_now = std::mem::take(&mut judgement.rejections);
            }
        }

        // Room comes and goes. Any other rule that fails now may be met by the rest of the rollout, or never.
        let is_about_room =
            |it: &Rejection| matches!(it, Rejection::Resource(_) | Rejection::Claim(_));
        if !obstacles_now.iter().all(is_about_room) {
            judgement.doubt(
                "whether the other pods and the volumes will allow it, which they do not now",
            );
        }
        Outcome {
            node,
            verdict: judgement.verdict(not_checked),
            judgement,
            obstacles_now,
            score: None,
        }
    }
}

/// An error on one node makes the scheduler give the pod up on all.
fn spread_scheduler_error(outcomes: &mut [Outcome]) {
    let Some(stopped) = outcomes
        .iter()
        .find(|it| it.judgement.scheduler_error().is_some())
    else {
        return;
    };
    let judgement = stopped.judgement.clone();
    for outcome in outcomes.iter_mut().filter(|it| it.verdict != Verdict::No) {
        outcome.verdict = Verdict::No;
        outcome.judgement = judgement.clone();
    }
}
