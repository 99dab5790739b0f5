//! Renders a layer table. `shaders/phantom.wgsl` is the GPU version.
//!
//! The code branches on a layer's type once per chunk of voxels, so the inner loops vectorize.

use super::Real;
use super::chunk::{CHUNK_LENGTH, PointChunk, VoxelChunk, build_chunk};
use super::procedural_noise::{WorleyNoise, compute_fractal_noise, smoothstep};
use super::random::{compute_sin_turns, convert_bits_to_uniform, hash_u32};
use crate::graph::PhantomQuantity;
use crate::graph::table::*;

/// Renders `quantity` for row `[y, z]` of the scene in `table` into `output`.
#[inline(always)]
pub fn render_row<T: Real>(
    table: &[T],
    quantity: PhantomQuantity,
    [y, z]: [usize; 2],
    output: &mut [T],
) {
    // A crowded scene has hundreds of layers, of which few reach any one row.
    let (mut row_table, mut is_parent_visible) = (Vec::new(), true);
    let layers = table.as_chunks().0.iter().map(LayerTableRow);
    for layer in layers.take_while(|layer| layer.get_integer(REGION) != REGION_NONE) {
        if layer.get_integer(NESTED) == 0 {
            is_parent_visible = layer.may_intersect_row([y, z]);
        }
        if is_parent_visible {
            row_table.extend_from_slice(layer.0);
        }
    }
    for (chunk_index, output_chunk) in output.chunks_mut(CHUNK_LENGTH).enumerate() {
        let values = render_chunk(&row_table, quantity, [chunk_index * CHUNK_LENGTH, y, z]);
        output_chunk.copy_from_slice(&values[..output_chunk.len()]);
    }
}

/// Renders the chunk of voxels along x from `start`. Layers are composited front to back, so
/// occluded layers are skipped.
#[inline(always)]
fn render_chunk<T: Real>(
    table: &[T],
    quantity: PhantomQuantity,
    start: [usize; 3],
) -> VoxelChunk<T> {
    let iter_layers_top_down = || table.as_chunks().0.iter().map(LayerTableRow).enumerate().rev();
    // `transmittance` is the weight of the remaining, lower layers in the result.
    let (mut values, mut transmittance) = ([T::zero(); CHUNK_LENGTH], [T::one(); CHUNK_LENGTH]);
    let (mut parent_coverage, mut parent_index) = ([T::one(); CHUNK_LENGTH], usize::MAX);
    for (layer_index, layer) in iter_layers_top_down() {
        if layer_index < parent_index {
            parent_coverage = [T::one(); CHUNK_LENGTH];
            parent_index = 0;
            if let Some((index, parent)) = iter_layers_top_down()
                .find(|(index, layer)| *index <= layer_index && layer.get_integer(NESTED) == 0)
            {
                (parent_coverage, parent_index) =
                    (parent.compute_coverage(&parent.compute_local_coordinates(start)), index);
            }
        }
        if is_all_nonpositive(&build_chunk!(|i| (transmittance[i] * parent_coverage[i]).abs())) {
            continue;
        }
        let (local_points, mut coverage) =
            (layer.compute_local_coordinates(start), parent_coverage);
        if layer.get_integer(NESTED) != 0 {
            let unclipped_coverage = layer.compute_coverage(&local_points);
            coverage = build_chunk!(|i| unclipped_coverage[i] * parent_coverage[i]);
        }
        if quantity == PhantomQuantity::Label {
            let is_labeled =
                |coverage: T| layer.0[LABEL] > T::zero() && coverage >= T::from_f64(0.5);
            coverage = build_chunk!(|i| if is_labeled(coverage[i]) { T::one() } else { T::zero() });
        }
        let weight = build_chunk!(|i| transmittance[i] * coverage[i]);
        if is_all_nonpositive(&build_chunk!(|i| weight[i].abs())) {
            continue;
        }
        let (field, blend) = match quantity {
            PhantomQuantity::Label => ([layer.0[LABEL]; CHUNK_LENGTH], BLEND_REPLACE),
            PhantomQuantity::Value => {
                (layer.evaluate_field(&local_points), layer.get_integer(BLEND))
            }
        };
        if blend == BLEND_MULTIPLY {
            transmittance = build_chunk!(|i| transmittance[i] + weight[i] * (field[i] - T::one()));
        } else {
            values = build_chunk!(|i| values[i] + weight[i] * field[i]);
        }
        if blend == BLEND_REPLACE {
            transmittance = build_chunk!(|i| transmittance[i] - weight[i]);
            if is_all_nonpositive(&build_chunk!(|i| transmittance[i].abs())) {
                break;
            }
        }
    }
    values
}

#[inline(always)]
fn is_all_nonpositive<T: Real>(values: &VoxelChunk<T>) -> bool {
    values.iter().fold(true, |is_nonpositive, &value| is_nonpositive & (value <= T::zero()))
}

#[derive(Clone, Copy)]
struct LayerTableRow<'a, T>(&'a [T; COLUMNS]);

impl<T: Real> LayerTableRow<'_, T> {
    #[inline(always)]
    fn get_integer(self, column: usize) -> usize {
        self.0[column].as_()
    }

    /// Computes the half-width of an ellipsoid's or a box's bounding box, in units of its radii. It
    /// includes the maximum displacement and the soft edge.
    #[inline(always)]
    fn compute_bounding_radius(self) -> T {
        let min_radius = self.0[RADII].min(self.0[RADII + 1]).min(self.0[RADII + 2]);
        T::one() + T::from_f64(1.6) * self.0[ROUGHNESS] + self.0[SOFTNESS] / min_radius
    }

    /// Returns false if the layer is a solid whose bounding box does not reach row `[y, z]`.
    #[inline(always)]
    fn may_intersect_row(self, [y, z]: [usize; 2]) -> bool {
        if ![REGION_ELLIPSOID, REGION_BOX].contains(&self.get_integer(REGION)) {
            return true;
        }
        let y_offset = T::from_i32(y as i32) - self.0[CENTRE + 1];
        let z_offset = T::from_i32(z as i32) - self.0[CENTRE + 2];
        let (mut start, mut end) = (T::neg_infinity(), T::infinity());
        let bounding_radius = self.compute_bounding_radius();
        for (axis, direction) in self.0[AXES..AXES + 9].as_chunks::<3>().0.iter().enumerate() {
            // Intersect the intervals of x within each pair of faces.
            let offset = direction[1] * y_offset + direction[2] * z_offset;
            let half_width = bounding_radius * self.0[RADII + axis];
            let [first, second] =
                [-half_width, half_width].map(|face| (face - offset) / direction[0]);
            (start, end) = (start.max(first.min(second)), end.min(first.max(second)));
        }
        start < end
    }

    /// Transforms the chunk of voxels from `start` to the layer's coordinate system.
    #[inline(always)]
    fn compute_local_coordinates(self, start: [usize; 3]) -> PointChunk<T> {
        let compute_offset = |axis: usize| T::from_i32(start[axis] as i32) - self.0[CENTRE + axis];
        let mut local_points = [[T::zero(); CHUNK_LENGTH]; 3];
        for (coordinates, direction) in
            local_points.iter_mut().zip(self.0[AXES..].as_chunks::<3>().0)
        {
            let first_coordinate = direction[0] * compute_offset(0)
                + direction[1] * compute_offset(1)
                + direction[2] * compute_offset(2);
            *coordinates =
                build_chunk!(|i| first_coordinate + direction[0] * T::from_i32(i as i32));
        }
        local_points
    }

    /// Divides x, y and z by the three table values from `first_column`.
    #[inline(always)]
    fn divide_by_columns(self, [x, y, z]: &PointChunk<T>, first_column: usize) -> PointChunk<T> {
        let [x_scale, y_scale, z_scale] = [
            self.0[first_column].recip(),
            self.0[first_column + 1].recip(),
            self.0[first_column + 2].recip(),
        ];
        [
            build_chunk!(|i| x[i] * x_scale),
            build_chunk!(|i| y[i] * y_scale),
            build_chunk!(|i| z[i] * z_scale),
        ]
    }

    /// Computes the layer's coverage of each voxel, from 0 to 1, from a signed distance that is
    /// negative inside the region.
    #[inline(always)]
    fn compute_coverage(self, local_points: &PointChunk<T>) -> VoxelChunk<T> {
        let (region, seed) = (self.get_integer(REGION), self.get_integer(SEED) as u32);
        if region == REGION_EVERYWHERE {
            return [T::one(); CHUNK_LENGTH];
        }
        let [level, thickness, roughness] = [self.0[LEVEL], self.0[THICKNESS], self.0[ROUGHNESS]];
        let radii = &self.0[RADII..RADII + 3];
        let min_radius = radii[0].min(radii[1]).min(radii[2]);
        let scaled = self.divide_by_columns(local_points, RADII);
        if region == REGION_ELLIPSOID || region == REGION_BOX {
            let bounding_radius = self.compute_bounding_radius();
            let [x, y, z] = &scaled;
            if is_all_nonpositive(&build_chunk!(
                |i| bounding_radius - x[i].abs().max(y[i].abs()).max(z[i].abs())
            )) {
                return [T::zero(); CHUNK_LENGTH];
            }
        }
        let is_level_set = (REGION_ISLANDS..=REGION_TUBES).contains(&region);
        let noise = if is_level_set {
            compute_fractal_noise(&scaled, seed, 3, roughness)
        } else if roughness > T::zero() {
            let unit_noise = compute_fractal_noise(&scaled, seed, 3, T::from_f64(0.5));
            build_chunk!(|i| roughness * unit_noise[i])
        } else {
            [T::zero(); CHUNK_LENGTH]
        };
        let mut opacity = [T::one(); CHUNK_LENGTH];
        let distance = match region {
            REGION_ELLIPSOID => {
                let (radius, gradient_norm) = (
                    compute_norms(&scaled),
                    compute_norms(&self.divide_by_columns(&scaled, RADII)),
                );
                let epsilon = T::from_f64(1e-6);
                build_chunk!(|i| {
                    (radius[i] - T::one() + noise[i]) * (radius[i] + epsilon)
                        / (gradient_norm[i] + epsilon / min_radius)
                })
            }
            REGION_BOX => build_chunk!(|i| {
                let compute_face_distance = |axis: usize| local_points[axis][i].abs() - radii[axis];
                compute_face_distance(0).max(compute_face_distance(1)).max(compute_face_distance(2))
                    + noise[i] * min_radius
            }),
            REGION_ISLANDS => build_chunk!(|i| (level - noise[i]) * min_radius),
            REGION_SHEETS => build_chunk!(|i| (noise[i] - level).abs() * min_radius - thickness),
            REGION_TUBES => {
                let max_distance = thickness + self.0[SOFTNESS];
                if is_all_nonpositive(&build_chunk!(
                    |i| max_distance - (noise[i] - level).abs() * min_radius
                )) {
                    return [T::zero(); CHUNK_LENGTH];
                }
                let second_noise = compute_fractal_noise(&scaled, seed + 16, 3, roughness);
                build_chunk!(|i| ((noise[i] - level).powi(2) + second_noise[i].powi(2)).sqrt()
                    * min_radius
                    - thickness)
            }
            _ => {
                let [x, y, z] = &scaled;
                let warped =
                    [build_chunk!(|i| x[i] + noise[i]), build_chunk!(|i| y[i] - noise[i]), *z];
                let worley = WorleyNoise::from_points(&warped, seed);
                if region == REGION_WALLS {
                    build_chunk!(|i| (worley.second_nearest_distances[i]
                        - worley.nearest_distances[i])
                        * T::from_f64(0.5)
                        * min_radius
                        - thickness)
                } else {
                    let sample_uniform = |i: usize, salt: u32| {
                        convert_bits_to_uniform::<T>(hash_u32(worley.nearest_hashes[i] ^ salt))
                    };
                    let map_to_scale = |uniform: T| T::from_f64(0.4) + T::from_f64(0.6) * uniform;
                    opacity = build_chunk!(|i| if sample_uniform(i, 1) < level {
                        map_to_scale(sample_uniform(i, 2))
                    } else {
                        T::zero()
                    });
                    build_chunk!(|i| worley.nearest_distances[i] * min_radius
                        - thickness * map_to_scale(sample_uniform(i, 3)))
                }
            }
        };
        let edge_slope = -self.0[SOFTNESS].recip();
        build_chunk!(|i| opacity[i] * compute_smooth_edge(distance[i] * edge_slope))
    }

    /// Evaluates the layer's field at `local_points`.
    #[inline(always)]
    fn evaluate_field(self, local_points: &PointChunk<T>) -> VoxelChunk<T> {
        let (scaled, variation) = (self.divide_by_columns(local_points, SCALE), self.0[VARIATION]);
        let pattern = match self.get_integer(FIELD) {
            FIELD_GAUSSIAN => {
                let [x, y, z] = &scaled;
                build_chunk!(
                    |i| (T::from_f64(-0.5) * (x[i] * x[i] + y[i] * y[i] + z[i] * z[i])).fast_exp()
                )
            }
            FIELD_WAVE => build_chunk!(|i| {
                let turns = scaled[0][i] + variation;
                compute_sin_turns(turns - turns.round())
            }),
            FIELD_STEP => {
                build_chunk!(|i| compute_smooth_edge(local_points[0][i] / self.0[SOFTNESS]))
            }
            FIELD_TEXTURE => compute_fractal_noise(
                &scaled,
                self.get_integer(SEED) as u32 + 32,
                self.get_integer(OCTAVES),
                variation,
            ),
            _ => [T::zero(); CHUNK_LENGTH],
        };
        build_chunk!(|i| self.0[BASE] + self.0[AMPLITUDE] * pattern[i])
    }
}

#[inline(always)]
fn compute_norms<T: Real>([x, y, z]: &PointChunk<T>) -> VoxelChunk<T> {
    build_chunk!(|i| (x[i] * x[i] + y[i] * y[i] + z[i] * z[i]).sqrt())
}

/// Computes a smooth step from 0 at `position` -0.5 to 1 at 0.5.
#[inline(always)]
fn compute_smooth_edge<T: Real>(position: T) -> T {
    smoothstep((position + T::from_f64(0.5)).max(T::zero()).min(T::one()))
}
