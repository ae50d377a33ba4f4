//! Draws a graph from left to right. `rust-sugiyama` places the nodes.

use itertools::Itertools;
use maud::{Markup, html};
use rust_sugiyama::{configure::Config, from_vertices_and_edges};

const MARGIN: f64 = 20.0;
/// A graph with more nodes is drawn densely.
const MAX_ROOMY: usize = 40;

struct Sizes {
    width: f64,
    height: f64,
    /// Between nodes, and between columns.
    gap: f64,
    lane: f64,
    letters: usize,
}

const ROOMY: Sizes = Sizes { width: 192.0, height: 58.0, gap: 16.0, lane: 48.0, letters: 18 };
const DENSE: Sizes = Sizes { width: 140.0, height: 26.0, gap: 5.0, lane: 64.0, letters: 14 };

#[derive(Default)]
pub struct Node {
    pub title: String,
    pub detail: String,
    pub link: Option<String>,
    /// Its classes in the style sheet.
    pub look: String,
    /// From 0 to 1.
    pub progress: Option<f64>,
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    edges: Vec<(u32, u32)>,
}

/// Keeps both ends, which is where names differ.
fn fit(text: &str, room: usize) -> String {
    let letters = text.chars().collect_vec();
    match letters.len().checked_sub(room + 1) {
        Some(excess) => letters[..room / 2]
            .iter()
            .chain(&['…'])
            .chain(&letters[room / 2 + excess + 2..])
            .collect(),
        None => text.into(),
    }
}

impl Graph {
    pub fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub fn join(&mut self, from: usize, to: usize) {
        self.edges.extend((from != to).then_some((from as u32, to as u32)));
    }

    /// The top left corner of each node. Unconnected parts lie below each other.
    fn corners(
        &self,
        edges: &[(u32, u32)],
        &Sizes { width, height, gap, lane, .. }: &Sizes,
        is_dense: bool,
    ) -> Vec<(f64, f64)> {
        let vertices =
            (0..self.nodes.len() as u32).map(|node| (node, (height, width))).collect_vec();
        let config = Config {
            vertex_spacing: gap,
            dummy_size: 0.25,
            transpose: !is_dense,
            ..Config::default()
        };
        let (mut corners, mut top) = (vec![(0.0, 0.0); vertices.len()], MARGIN);
        let parts =
            from_vertices_and_edges(&vertices, edges, &config).into_iter().map(|(part, ..)| part);
        for part in parts.sorted_by_key(|part| {
            (std::cmp::Reverse(part.len()), part.iter().map(|(node, _)| *node).min())
        }) {
            let layers = part
                .iter()
                .map(|(_, (_, layer))| layer.abs())
                .sorted_by(f64::total_cmp)
                .dedup()
                .collect_vec();
            let part = part
                .into_iter()
                .sorted_by(|(_, one), (_, other)| one.0.total_cmp(&other.0))
                .collect_vec();
            let (first, mut filled, mut bottom) = (part[0].1.0, vec![0.0; layers.len()], top);
            for (node, (across, layer)) in part {
                let column = layers.partition_point(|other| *other < layer.abs());
                // A large graph keeps the library's order without its spacing, which would leave most of the view empty.
                let y = top + if is_dense { filled[column] } else { (across - first).round() };
                corners[node] = (MARGIN + (width + lane) * column as f64, y);
                filled[column] += height + gap;
                bottom = bottom.max(y);
            }
            top = bottom + height + gap;
        }
        corners
    }

    pub fn draw(&self, label: &str) -> Markup {
        let (edges, is_dense) =
            (self.edges.iter().copied().unique().collect_vec(), self.nodes.len() > MAX_ROOMY);
        let sizes @ Sizes { width, height, gap, lane, letters } =
            if is_dense { DENSE } else { ROOMY };
        let (corners, middle) =
            (self.corners(&edges, &sizes, is_dense), if is_dense { 13 } else { 21 });
        let (right, bottom) = corners
            .iter()
            .fold((0f64, 0f64), |(right, bottom), (x, y)| (right.max(*x), bottom.max(*y)));
        let curve = |(from, to): &(u32, u32)| {
            let [(x1, y1), (x2, y2)] =
                [from, to].map(|node| corners[*node as usize]).map(|(x, y)| (x, y + height / 2.0));
            let bend = |(x1, y1): (f64, f64), x2, y2| {
                format!("C{0} {y1} {0} {y2} {x2} {y2}", (x1 + x2) / 2.0)
            };
            let (start, turn, end) = (x1 + width, x2 - lane, x2 - 6.0);
            // Behind a box that it passes, it would seem to start or end there.
            let passed = corners
                .iter()
                .filter(|(x, _)| x1 < *x && *x < x2)
                .map(|(_, top)| *top)
                .collect_vec();
            let beside = passed.iter().flat_map(|top| [top - gap / 2.0, top + height + gap / 2.0]);
            let level = beside
                .chain([y1])
                .sorted_by_key(|y| (y - y1).abs() as u64)
                .find(|y| passed.iter().all(|top| y < top || *y > top + height));
            match level.filter(|level| *level != y1) {
                Some(level) => format!(
                    "M{start} {y1}{}H{turn}{}",
                    bend((start, y1), start + lane, level),
                    bend((turn, level), end, y2)
                ),
                None => format!("M{start} {y1}H{turn}{}", bend((turn, y1), end, y2)),
            }
        };
        html! {
            div.graph.dense[is_dense] #graph tabindex="0" role="group" aria-label=(label) {
                svg width=(right + width + MARGIN) height=(bottom + height + MARGIN) {
                    marker #arrow viewBox="0 0 8 8" refX="3" refY="4" markerWidth="6" markerHeight="6" orient="auto" { path d="M0 0L8 4L0 8z" {} }
                    @for edge in &edges { path.edge d=(curve(edge)) marker-end="url(#arrow)" {} }
                    @for (node, (x, y)) in self.nodes.iter().zip(&corners) {
                        a class={ "node " (node.look) } href=[&node.link] transform={ "translate(" (x) " " (y) ")" } {
                            title { (node.title) ": " (node.detail) }
                            rect.box width=(width) height=(height) rx="8" {}
                            circle cx="16" cy=(middle) r="5" {}
                            text.name x="28" y=(middle + 5) { (fit(&node.title, letters)) }
                            @if !is_dense { text.detail x="11" y="45" { (fit(&node.detail, letters + 9)) } }
                            @if let Some(part) = node.progress { rect.bar x="10" y=(height - 5.0) height="3" rx="1.5" width=((width - 20.0) * part) {} }
                        }
                    }
                }
            }
        }
    }
}
