//! Chooses the resolution at which a segmenter sees each object.
//!
//! The network runs on every level of an image pyramid. A large object of a coarse level replaces
//! the prediction of the next finer level, if the flows there do not agree with any objects.

use std::collections::HashMap;

use super::instances::Instances;
use super::prediction::Prediction;
use super::predictor::Predictor;
use crate::analysis::coordinates::iter_face_neighbors;
use crate::analysis::resample::AxisResampler;
use crate::{Grid, Result};

/// In voxels, for a plane and a volume: the longest side of the coarsest level is at least this.
const MIN_LEVEL_LENGTHS: [usize; 2] = [48, 32];
/// A smaller object is never taken from a coarser level. The radii are 22 in 2D and 14 in 3D.
const MIN_COARSE_VOXEL_COUNTS: [f64; 2] = [1500.0, 11_500.0];
/// The flow agreement that an object of a coarser level must reach.
const MIN_COARSE_AGREEMENT: f64 = 0.65;
/// The amount by which it must also exceed the agreement at the finer level.
const AGREEMENT_MARGIN: f64 = 0.1;
/// A coarse object is a colony, and is never taken, if objects of the finer level cover this
/// fraction of it and [`MIN_COLONY_OBJECT_COUNT`] times the area of their largest.
const MIN_COLONY_COVERAGE: f64 = 0.1;
const MIN_COLONY_OBJECT_COUNT: f64 = 5.0;
/// If most of the foreground comes from a coarser level, the finer level magnifies noise and
/// texture. Only its objects with this mean foreground probability are then kept.
const MIN_FINE_CONFIDENCE: f64 = 0.88;

/// How the resolution of the network's input is chosen.
#[derive(Clone, Copy)]
pub enum ScaleChoice {
    PerObject,
    /// Every axis is downsampled by this factor.
    Shrink(usize),
    /// The finest axis is downsampled by this factor, and coarser axes only as far as isotropy
    /// allows. A factor below 1 enlarges.
    Factor(f64),
}

/// A standardized plane or volume.
pub struct NetworkInput<'a> {
    pub values: &'a [f32],
    /// True for masked voxels, whose `values` are interpolated.
    pub is_excluded: &'a [bool],
    pub grid: Grid,
    /// The voxel size along each axis, relative to the finest.
    pub spacing: [f64; 3],
    pub dimension_count: usize,
}

/// The result for one level, or for the input.
pub struct LevelResult {
    pub prediction: Prediction,
    pub instances: Instances,
    /// The downsampling factor of the level from which most of the foreground comes.
    pub shrink: usize,
}

impl NetworkInput<'_> {
    pub fn segment(&self, predictor: &mut Predictor, scale: ScaleChoice) -> Result<LevelResult> {
        let (network_grid, shrink) = match scale {
            ScaleChoice::PerObject => return self.segment_pyramid(predictor, 1),
            ScaleChoice::Shrink(shrink) => {
                (self.grid.sizes().map(|length| length.div_ceil(shrink)).into(), shrink)
            }
            ScaleChoice::Factor(factor) => {
                (self.compute_level_grid(factor), factor.round().max(1.0) as usize)
            }
        };
        let mut prediction = predictor.predict(self.values, self.grid, network_grid, scale)?;
        if network_grid != self.grid {
            prediction = prediction.resample_to_grid(self.grid);
        }
        Ok(self.extract_instances(prediction, shrink))
    }

    /// Computes the grid on which the finest axis is downsampled by `factor`.
    pub fn compute_level_grid(&self, factor: f64) -> Grid {
        let compute_length = |axis: usize| {
            let axis_factor = (factor / self.spacing[axis]).max(factor.min(1.0));
            let length = self.grid.sizes()[axis];
            if length == 1 { 1 } else { (length as f64 / axis_factor).ceil() as usize }
        };
        [0, 1, 2].map(compute_length).into()
    }

    fn extract_instances(&self, mut prediction: Prediction, shrink: usize) -> LevelResult {
        if self.is_excluded.contains(&true) {
            let resamplers = AxisResampler::from_grids(self.grid, prediction.grid);
            let is_excluded =
                AxisResampler::select_nearest(&resamplers, self.is_excluded, self.grid);
            prediction.exclude_voxels(&is_excluded);
        }
        LevelResult { instances: Instances::from_prediction(&prediction), prediction, shrink }
    }

    /// Segments the level that is downsampled by `shrink`, with the help of all coarser levels.
    fn segment_pyramid(&self, predictor: &mut Predictor, shrink: usize) -> Result<LevelResult> {
        let [grid, coarse_grid] =
            [1, 2].map(|factor| self.compute_level_grid((factor * shrink) as f64));
        let prediction = predictor.predict(self.values, self.grid, grid, ScaleChoice::PerObject)?;
        let fine = self.extract_instances(prediction, shrink);
        if coarse_grid.sizes().into_iter().max() < Some(MIN_LEVEL_LENGTHS[self.dimension_count - 2])
        {
            return Ok(fine);
        }
        let coarse = self.segment_pyramid(predictor, 2 * shrink)?;
        Ok(self.combine_levels(fine, &coarse))
    }

    fn combine_levels(&self, mut fine: LevelResult, coarse: &LevelResult) -> LevelResult {
        let grid = fine.prediction.grid;
        let resamplers = AxisResampler::from_grids(coarse.prediction.grid, grid);
        let coarse_labels = AxisResampler::select_nearest(
            &resamplers,
            &coarse.instances.labels,
            coarse.prediction.grid,
        );
        let is_selected =
            self.select_coarse_objects(&fine, &coarse_labels, &coarse.instances.agreements);
        if !is_selected.contains(&true) {
            return fine;
        }
        let upsampled = coarse.prediction.resample_to_grid(grid);
        let is_in_selected = |index: usize| is_selected[coarse_labels[index] as usize];
        let Instances { labels, confidences, .. } = &fine.instances;
        let indices = 0..grid.voxel_count();
        let selected_count = indices.clone().filter(|&index| is_in_selected(index)).count();
        let other_count =
            indices.clone().filter(|&index| labels[index] > 0 && !is_in_selected(index)).count();
        let is_coarse_dominant = selected_count > other_count;
        // The interpolated contour is smoother than that of the upsampled labels.
        let is_replaced = |&index: &usize| {
            is_in_selected(index)
                || is_coarse_dominant && confidences[labels[index] as usize] < MIN_FINE_CONFIDENCE
                || upsampled.object_logits()[index] > 0.0
                    && iter_face_neighbors(grid, index).any(is_in_selected)
        };
        for index in indices.filter(is_replaced) {
            let channels = fine.prediction.channels.iter_mut().zip(&upsampled.channels);
            channels.for_each(|(target, source)| target[index] = source[index]);
        }
        let shrink = if is_coarse_dominant { coarse.shrink } else { fine.shrink };
        self.extract_instances(fine.prediction, shrink)
    }

    /// Returns, by label, whether an object of the coarser level replaces the prediction of `fine`.
    /// `coarse_labels` are on the grid of `fine`.
    fn select_coarse_objects(
        &self,
        fine: &LevelResult,
        coarse_labels: &[u32],
        coarse_agreements: &[f64],
    ) -> Vec<bool> {
        // By coarse label, the voxel count of each fine label that it covers.
        let mut overlaps = vec![HashMap::<u32, usize>::new(); coarse_agreements.len()];
        let mut start = 0;
        for run in coarse_labels.chunk_by(|a, b| a == b) {
            let fine_labels = &fine.instances.labels[start..start + run.len()];
            for fine_run in fine_labels.chunk_by(|a, b| a == b).filter(|_| run[0] > 0) {
                *overlaps[run[0] as usize].entry(fine_run[0]).or_default() += fine_run.len();
            }
            start += run.len();
        }
        let min_voxel_count = MIN_COARSE_VOXEL_COUNTS[self.dimension_count - 2];
        let is_better = |(overlaps, &coarse_agreement): (&HashMap<u32, usize>, &f64)| {
            let voxel_count = overlaps.values().sum::<usize>() as f64;
            let mut objects: Vec<_> = overlaps.iter().filter(|(label, _)| **label > 0).collect();
            objects.sort_unstable();
            let (mut agreement_sum, mut foreground_count, mut max_count) = (0.0, 0.0, 1f64);
            for (&label, &count) in objects {
                agreement_sum += count as f64 * fine.instances.agreements[label as usize];
                (foreground_count, max_count) =
                    (foreground_count + count as f64, max_count.max(count as f64));
            }
            // Background between small objects is no error, but a hole in a large one is.
            let hole_count = (voxel_count - foreground_count) * max_count / voxel_count;
            let fine_agreement = agreement_sum / (foreground_count + hole_count);
            let is_colony = foreground_count > MIN_COLONY_COVERAGE * voxel_count
                && foreground_count > MIN_COLONY_OBJECT_COUNT * max_count;
            !is_colony
                && voxel_count >= min_voxel_count
                && coarse_agreement >= MIN_COARSE_AGREEMENT.max(fine_agreement + AGREEMENT_MARGIN)
        };
        overlaps.iter().zip(coarse_agreements).map(is_better).collect()
    }
}
