//! Runs a segmenter on one plane or volume, at any resolution.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::prediction::Prediction;
use super::pyramid::ScaleChoice;
use crate::analysis::resample::AxisResampler;
use crate::inference::TiledNetwork;
use crate::{Device, Grid, Model, Result};

/// A segmenter, with its compiled programs by input size.
pub struct Predictor<'a> {
    device: &'a Device,
    model: &'a Model,
    networks: HashMap<Grid, TiledNetwork>,
}

impl<'a> Predictor<'a> {
    pub fn new(device: &'a Device, model: &'a Model) -> Self {
        Self { device, model, networks: HashMap::new() }
    }

    /// Resamples the standardized `values` from `grid` to `network_grid`, and runs the network.
    /// Unless `scale` is a shrink factor, the prediction is averaged with that for the point
    /// reflection of `values`.
    pub fn predict(
        &mut self,
        values: &[f32],
        grid: Grid,
        network_grid: Grid,
        scale: ScaleChoice,
    ) -> Result<Prediction> {
        if grid != network_grid {
            let resamplers = AxisResampler::from_grids(grid, network_grid);
            let resampled = AxisResampler::interpolate_image(&resamplers, values, grid);
            return self.predict(&resampled, network_grid, network_grid, scale);
        }
        let mut prediction = self.run_network(values, grid)?;
        if !matches!(scale, ScaleChoice::Shrink(_)) {
            let reflected_values: Vec<f32> = values.iter().rev().copied().collect();
            prediction.average_with_reflection(&self.run_network(&reflected_values, grid)?);
        }
        Ok(prediction)
    }

    fn run_network(&mut self, values: &[f32], grid: Grid) -> Result<Prediction> {
        let Self { device, model, .. } = *self;
        let network = match self.networks.entry(grid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(TiledNetwork::new(
                model,
                |tile_size| model.network().build_graph(tile_size),
                grid,
                device,
                device.select_fastest_precision(),
                device.compute_default_memory_budget(),
            )?),
        };
        let (tile_size, channel_count) =
            (network.tiling.tile_size, network.output.shape().channel_count);
        let mut channels = vec![vec![0.0; grid.voxel_count()]; channel_count];
        let mut tile_output = Vec::new();
        for tile in network.tiling.iter_tiles().collect::<Vec<_>>() {
            network.run_tile(&tile, values, |value| value, &mut tile_output)?;
            let [x_range, y_range, z_range] = tile.output_region.clone();
            for (y, z) in z_range.flat_map(|z| y_range.clone().map(move |y| (y, z))) {
                let position = [x_range.start, y, z];
                let tile_index = tile_size
                    .linear_index([0, 1, 2].map(|axis| position[axis] - tile.origin[axis]));
                for (channel_index, channel) in channels.iter_mut().enumerate() {
                    let outputs = tile_output[tile_index * channel_count + channel_index..].iter();
                    let row = &mut channel[grid.linear_index(position)..][..x_range.len()];
                    row.iter_mut().zip(outputs.step_by(channel_count)).for_each(|(a, &b)| *a = b);
                }
            }
        }
        Ok(Prediction { grid, channels })
    }
}
