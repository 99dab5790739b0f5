//! Converts a prediction to labelled objects.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::merging::merge_basins;
use super::prediction::{Prediction, compute_sigmoid};
use super::watershed::find_basins;

/// An object with a lower mean foreground probability is dropped.
const MIN_CONFIDENCE: f64 = 0.7;
/// An object with a lower flow agreement is dropped.
const MIN_AGREEMENT: f64 = 0.2;
/// In adjacent slices, two sections belong to one object if they overlap by this fraction of the
/// smaller one, and neither overlaps another more.
const MIN_SLICE_OVERLAP: f64 = 0.5;

/// The objects of one plane or volume.
pub struct Instances {
    /// Each voxel's label, or 0 for the background. Labels need not be consecutive.
    pub labels: Vec<u32>,
    /// By label: how well the predicted flows agree with the object, from 0 to 1.
    pub agreements: Vec<f64>,
    /// By label: the mean foreground probability.
    pub confidences: Vec<f64>,
}

impl Instances {
    /// Separates the objects of `prediction`, and drops those of which the network is unsure.
    pub fn from_prediction(prediction: &Prediction) -> Self {
        let basins = find_basins(prediction);
        let (roots, agreements): (Vec<usize>, Vec<f64>) =
            merge_basins(&basins, prediction).into_iter().unzip();
        let mut labels = basins.labels;
        let mut voxel_counts = vec![0usize; roots.len()];
        let mut confidences = vec![0.0; roots.len()];
        let voxels = labels.iter_mut().zip(prediction.object_logits());
        for (label, &logit) in voxels.filter(|(label, _)| **label > 0) {
            let root = roots[*label as usize];
            *label = root as u32;
            voxel_counts[root] += 1;
            confidences[root] += f64::from(compute_sigmoid(logit));
        }
        confidences
            .iter_mut()
            .zip(voxel_counts)
            .for_each(|(sum, count)| *sum /= count.max(1) as f64);
        let is_rejected =
            |label: usize| confidences[label] < MIN_CONFIDENCE || agreements[label] < MIN_AGREEMENT;
        labels
            .iter_mut()
            .filter(|label| is_rejected(**label as usize))
            .for_each(|label| *label = 0);
        Self { labels, agreements, confidences }
    }
}

/// Joins the objects of successive slices into one label volume.
#[derive(Default)]
pub struct SliceStitcher {
    pub labels: Vec<u32>,
    label_count: u32,
}

impl SliceStitcher {
    /// Appends a slice. An object that continues one of the previous slice takes its label.
    pub fn append_slice(&mut self, labels: &[u32]) {
        let previous = &self.labels[self.labels.len().saturating_sub(labels.len())..];
        let mut overlaps = BTreeMap::<[u32; 2], usize>::new();
        let mut areas = [(); 2].map(|()| BTreeMap::<u32, usize>::new());
        for pair in
            previous.iter().zip(labels).map(|(&a, &b)| [a, b]).filter(|&pair| pair != [0; 2])
        {
            (0..2).for_each(|side| *areas[side].entry(pair[side]).or_default() += 1);
            *overlaps.entry(pair).or_default() += 1;
        }
        let mut candidates: Vec<_> =
            overlaps.into_iter().filter(|(pair, _)| !pair.contains(&0)).collect();
        candidates.sort_by_key(|&(_, overlap)| Reverse(overlap));
        let mut new_labels = vec![0; labels.iter().max().map_or(0, |&max| max as usize) + 1];
        for (pair, overlap) in candidates {
            if let [Some(&first_area), Some(&second_area)] =
                [0, 1].map(|side| areas[side].get(&pair[side]))
                && overlap as f64 >= MIN_SLICE_OVERLAP * first_area.min(second_area) as f64
            {
                new_labels[pair[1] as usize] = pair[0];
                // Each section is matched at most once.
                (0..2).for_each(|side| _ = areas[side].remove(&pair[side]));
            }
        }
        for &label in labels {
            if label > 0 && new_labels[label as usize] == 0 {
                self.label_count += 1;
                new_labels[label as usize] = self.label_count;
            }
            self.labels.push(new_labels[label as usize]);
        }
    }
}

/// Drops the objects with fewer than `min_voxel_count` voxels, and numbers the others from 1 by
/// decreasing size. Returns the voxel indices of each.
pub fn renumber_objects(labels: &mut [u32], min_voxel_count: usize) -> Vec<Vec<usize>> {
    let mut objects = vec![Vec::new(); labels.iter().max().map_or(0, |&max| max as usize)];
    for (index, label) in labels.iter_mut().enumerate().filter(|(_, label)| **label > 0) {
        objects[std::mem::take(label) as usize - 1].push(index);
    }
    objects.retain(|voxels| voxels.len() >= min_voxel_count.max(1));
    objects.sort_by_key(|voxels| (Reverse(voxels.len()), voxels[0]));
    for (label, voxels) in (1..).zip(&objects) {
        voxels.iter().for_each(|&index| labels[index] = label);
    }
    objects
}
