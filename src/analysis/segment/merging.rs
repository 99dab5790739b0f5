//! Merges adjacent watershed basins into objects, greedily.
//!
//! Two regions merge if the boundary between them is weak, or if the flow field of their union fits
//! the prediction better than their separate fields. Where the two disagree, the stronger decides.

use std::collections::{BTreeMap, BinaryHeap};

use glam::{DVec2, DVec3};
use pgdl_core::to_dvec3;

use super::contact::{Contact, compute_depth_weights};
use super::flow::RegionMoments;
use super::prediction::Prediction;
use super::watershed::Basins;

/// A region with fewer voxels always joins a neighbor.
const MIN_VOXEL_COUNT: f64 = 5.0;
/// A region with a smaller fraction of its neighbor's voxels always joins a neighbor.
const MIN_SIZE_RATIO: f64 = 0.02;
/// Without flows, a boundary separates two regions if it rises this far above both.
const MIN_RIDGE_HEIGHT: f64 = 0.2;
/// With flows, a boundary that rises less above both regions favors their merge.
const NEUTRAL_RIDGE_HEIGHT: f64 = 0.18;
/// The weight of the boundary, relative to the gain in flow agreement.
const RIDGE_WEIGHT: f64 = 1.5;
/// A step field divides an object into parts of at least this size ratio.
const MIN_STEP_SIZE_RATIO: f64 = 0.5;
/// A boundary that may be a step counts as at most this high, so that the flows decide.
const MAX_STEP_RIDGE_HEIGHT: f64 = 0.08;
/// The resolution of the merge priority. It limits how often a pair is queued again.
const PRIORITY_STEP: f64 = 0.01;

struct Region {
    moments: RegionMoments,
    /// The cached [`RegionMoments::compute_score`].
    score: f64,
    min_height: f64,
    /// The sum of the depth-weighted heights, and the sum of the weights.
    height_sums: DVec2,
    /// By index of the adjacent region.
    contacts: BTreeMap<usize, Contact>,
    /// The index of the region that this one has joined, or its own.
    parent: usize,
}

/// The region adjacency graph. A region's index is the label of its basin.
struct RegionGraph {
    regions: Vec<Region>,
    /// The number of flow components: 0, 2 or 3.
    flow_count: usize,
}

/// Returns, for each basin label, the label of the basin that represents its object, and the
/// object's flow agreement: 1 if the predicted flows match it, and 0 if they are unrelated to it.
pub fn merge_basins(basins: &Basins, prediction: &Prediction) -> Vec<(usize, f64)> {
    let mut graph = RegionGraph::new(basins, prediction);
    // A merge also changes the gains of pairs that were not queued.
    while graph.merge_queued_pairs() {}
    let find_root = |index: usize| {
        let mut root = index;
        while graph.regions[root].parent != root {
            root = graph.regions[root].parent;
        }
        (root, graph.compute_agreement(&graph.regions[root]))
    };
    (0..graph.regions.len()).map(find_root).collect()
}

impl RegionGraph {
    fn new(Basins { labels, count, heights }: &Basins, prediction: &Prediction) -> Self {
        let create_region = |index| Region {
            moments: RegionMoments::EMPTY,
            score: 0.0,
            min_height: f64::INFINITY,
            height_sums: DVec2::ZERO,
            contacts: BTreeMap::new(),
            parent: index,
        };
        let regions = (0..=*count).map(create_region).collect();
        let (grid, mut graph) =
            (prediction.grid, Self { regions, flow_count: prediction.flows().len() });
        // `MIN_RIDGE_HEIGHT` applies to the unweighted mean in a plane.
        let weights = match graph.flow_count > 0 || grid.depth > 1 {
            true => compute_depth_weights(labels, grid),
            false => vec![1.0; labels.len()],
        };
        for (index, &label) in labels.iter().enumerate().filter(|(_, label)| **label > 0) {
            let (position, region) =
                (grid.unravel_index(index), &mut graph.regions[label as usize]);
            region.moments +=
                RegionMoments::from_voxel(to_dvec3(position), prediction.get_flow(index));
            region.height_sums +=
                DVec2::new(heights[index].into(), 1.0) * f64::from(weights[index]);
            region.min_height = region.min_height.min(heights[index].into());
            for axis in (0..3).filter(|&axis| position[axis] > 0) {
                let neighbor = index - grid.strides()[axis];
                if ![0, label].contains(&labels[neighbor]) {
                    let contact = Contact::from_face(
                        to_dvec3(position) - 0.5 * DVec3::AXES[axis],
                        heights[index].max(heights[neighbor]).into(),
                        weights[index].min(weights[neighbor]).into(),
                    );
                    graph.add_contact(
                        [label, labels[neighbor]].map(|label| label as usize),
                        contact,
                    );
                }
            }
        }
        graph.regions[1..]
            .iter_mut()
            .for_each(|region| region.score = region.moments.compute_score());
        graph
    }

    fn add_contact(&mut self, [first, second]: [usize; 2], contact: Contact) {
        for (index, other) in [(first, second), (second, first)] {
            let entry = self.regions[index].contacts.entry(other);
            entry.and_modify(|total| *total += contact).or_insert(contact);
        }
    }

    fn compute_agreement(&self, region: &Region) -> f64 {
        if self.flow_count == 0 {
            return 1.0;
        }
        (region.score / (region.moments.voxel_count * self.flow_count as f64)).clamp(0.0, 1.0)
    }

    /// Computes the priority of merging `pair`, or returns `None` if the regions stay apart.
    /// Fragments that fit no neighbor have a negative priority, so they join last.
    fn compute_priority(&self, pair: [usize; 2]) -> Option<i64> {
        let contact = self.regions[pair[0]].contacts.get(&pair[1])?;
        let mut regions = pair.map(|index| &self.regions[index]);
        regions.sort_by(|a, b| a.moments.voxel_count.total_cmp(&b.moments.voxel_count));
        let [small, large] = regions;
        let [small_count, large_count] = regions.map(|region| region.moments.voxel_count);
        let contact_height = contact.compute_mean_height();
        let gain = if self.flow_count == 0 {
            MIN_RIDGE_HEIGHT - (contact_height - small.min_height.max(large.min_height))
        } else {
            // A pattern raises the boundary probability throughout an object.
            let [small_height, large_height] =
                regions.map(|region| region.height_sums.x / region.height_sums.y);
            let ridge_height = contact_height - small_height.max(large_height);
            let score_gain =
                (small.moments + large.moments).compute_score() - small.score - large.score;
            // A straight edge between halves is as likely a step within one object as a boundary.
            let may_be_step = small_count > MIN_STEP_SIZE_RATIO * large_count
                && contact.is_planar(self.flow_count);
            let ridge_height =
                if may_be_step { ridge_height.min(MAX_STEP_RIDGE_HEIGHT) } else { ridge_height };
            score_gain / (small_count * self.flow_count as f64)
                + RIDGE_WEIGHT * (NEUTRAL_RIDGE_HEIGHT - ridge_height)
        };
        let is_fragment = small_count < MIN_VOXEL_COUNT.max(MIN_SIZE_RATIO * large_count);
        (gain > 0.0 || is_fragment).then(|| (gain / PRIORITY_STEP).floor() as i64)
    }

    /// Queues every adjacent pair, and merges them in order of priority. Returns whether any did.
    fn merge_queued_pairs(&mut self) -> bool {
        let pairs = self.regions.iter().enumerate().flat_map(|(index, region)| {
            region.contacts.range(..index).map(move |(&other, _)| [index, other])
        });
        let mut queue: BinaryHeap<_> =
            pairs.filter_map(|pair| Some((self.compute_priority(pair)?, pair))).collect();
        let has_merges = !queue.is_empty();
        while let Some((queued_priority, mut pair)) = queue.pop() {
            match self.compute_priority(pair) {
                None => {}
                Some(priority) if priority < queued_priority => queue.push((priority, pair)),
                Some(_) => {
                    // The larger region absorbs the smaller, which keeps the parent chains short.
                    pair.sort_by_key(|&index| self.regions[index].moments.voxel_count as u64);
                    let [source, target] = pair;
                    for other in self.merge_regions(source, target) {
                        let pair = [target, other];
                        queue.extend(self.compute_priority(pair).map(|priority| (priority, pair)));
                    }
                }
            }
        }
        has_merges
    }

    /// Moves region `source` into `target`. Returns the other neighbors of `source`.
    fn merge_regions(&mut self, source: usize, target: usize) -> Vec<usize> {
        let mut contacts = std::mem::take(&mut self.regions[source].contacts);
        self.regions[source].parent = target;
        let Region { moments, min_height, height_sums, .. } = self.regions[source];
        let merged = &mut self.regions[target];
        merged.moments += moments;
        merged.height_sums += height_sums;
        merged.score = merged.moments.compute_score();
        merged.min_height = merged.min_height.min(min_height);
        merged.contacts.remove(&source);
        contacts.remove(&target);
        for (&other, &contact) in &contacts {
            self.regions[other].contacts.remove(&source);
            self.add_contact([target, other], contact);
        }
        contacts.into_keys().collect()
    }
}
