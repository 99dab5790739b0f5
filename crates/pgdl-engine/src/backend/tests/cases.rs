//! Small graphs that cover every kernel, for the parity and shader tests.
//!
//! The `pgdl` crate has further cases for its networks, scenes and physics.

use crate::Grid;
use crate::graph::{
    Axis, Conv, Expr, Kernel, PaddingMode, PhantomQuantity, Shape, StencilTap, table,
};
use crate::testing::{GraphTestCase, build_shape};

/// Builds the forward pass, weight gradient and input gradient of one convolution.
pub fn build_conv_case(
    conv: Conv,
    input_shape: Shape,
    output_channel_count: usize,
) -> GraphTestCase {
    let name = format!("{conv:?} on {input_shape} to {output_channel_count}");
    let case = GraphTestCase::new(name, |graph| {
        let weight_shape = conv.weight_shape(input_shape.channel_count, output_channel_count);
        let output_shape = input_shape.with_channels(output_channel_count);
        let [image, weights, gradient] =
            [input_shape, weight_shape, output_shape].map(|shape| graph.input(shape));
        let mut outputs = vec![
            graph.conv(conv, image, weights),
            graph.push_kernel(Kernel::ConvWeightGradient(conv), &[image, gradient], weight_shape),
        ];
        if conv.padding_mode == PaddingMode::Zero {
            let kernel = Kernel::ConvInputGradient(conv);
            outputs.push(graph.push_kernel(kernel, &[gradient, weights], input_shape));
        }
        outputs
    });
    // The inputs are exact in 16 bits, so mixed precision needs no extra tolerance.
    GraphTestCase { mixed_tolerance: Some(case.tolerance), ..case }
}

pub fn build_conv_cases() -> Vec<GraphTestCase> {
    let [nearest_2d, nearest_3d] =
        [2, 3].map(|dimension_count| Conv::new(dimension_count).with_padding(PaddingMode::Nearest));
    vec![
        build_conv_case(Conv::new(2), build_shape(1, [1, 1, 1], 1), 1),
        build_conv_case(Conv::new(2), build_shape(3, [2, 5, 1], 3), 5),
        build_conv_case(Conv::new(2), build_shape(2, [37, 11, 2], 1), 32),
        build_conv_case(Conv::new(2), build_shape(1, [131, 13, 1], 16), 24),
        build_conv_case(Conv::new(3), build_shape(1, [2, 1, 2], 32), 16),
        build_conv_case(Conv::new(3), build_shape(2, [7, 5, 3], 18), 1),
        build_conv_case(Conv::new(3), build_shape(2, [37, 9, 3], 24), 1),
        build_conv_case(nearest_2d, build_shape(1, [3, 2, 1], 8), 1),
        build_conv_case(nearest_2d, build_shape(2, [19, 3, 1], 4), 16),
        build_conv_case(nearest_3d, build_shape(1, [5, 9, 7], 8), 20),
        build_conv_case(Conv::from_kernel_size([1, 1, 1]), build_shape(2, [37, 19, 2], 16), 24),
        build_conv_case(Conv::from_kernel_size([1, 1, 3]), build_shape(2, [5, 3, 4], 3), 1),
        build_conv_case(Conv::from_kernel_size([5, 3, 1]), build_shape(1, [35, 9, 1], 2), 4),
        build_conv_case(
            Conv::from_kernel_size([7, 5, 3]).with_padding(PaddingMode::Nearest),
            build_shape(2, [2, 6, 3], 1),
            2,
        ),
    ]
}

fn build_pointwise_cases() -> Vec<GraphTestCase> {
    let build_arithmetic_case = |shape: Shape| {
        GraphTestCase::new(format!("arithmetic on {shape}"), |graph| {
            let [a, b] = [graph.input(shape), graph.input(shape)];
            let per_channel = graph.input(Shape::matrix(1, shape.channel_count));
            let per_sample = graph.input(Shape::per_sample(shape.batch_size, 1));
            let positive = graph.map(a * a + 0.5);
            let position = [Axis::Channel, Axis::X, Axis::Y, Axis::Z, Axis::Batch]
                .into_iter()
                .fold(Expr::from(0.0), |sum, axis| sum * 0.5 + Expr::coordinate(axis));
            let quotient = (b - per_channel) / Expr::from(positive).sqrt();
            vec![
                graph.map(quotient + (a * per_sample).exp().gate(b)),
                graph.map((a + 0.01).min(b).max(per_channel + 0.03) + (b * 2.0 + 0.1).floor()),
                graph.map(Expr::from(positive).ln() * position + Expr::from(b).relu()),
            ]
        })
    };
    let build_upsampling_case = |coarse_shape: Shape, fine_shape: Shape| {
        GraphTestCase::new(format!("{coarse_shape} upsampled to {fine_shape}"), |graph| {
            let [coarse, fine] = [graph.input(coarse_shape), graph.input(fine_shape)];
            vec![graph.map(coarse + fine)]
        })
    };
    vec![
        build_arithmetic_case(Shape::SCALAR),
        build_arithmetic_case(build_shape(2, [7, 3, 5], 3)),
        build_arithmetic_case(build_shape(3, [67, 5, 1], 24)),
        build_upsampling_case(build_shape(2, [3, 5, 1], 20), build_shape(2, [6, 10, 2], 20)),
        build_upsampling_case(build_shape(1, [171, 2, 1], 1), build_shape(2, [342, 2, 1], 3)),
    ]
}

fn build_sum_cases() -> Vec<GraphTestCase> {
    let build_case = |input_shape: Shape, output_shape: Shape| {
        GraphTestCase::new(format!("sum of {input_shape} to {output_shape}"), |graph| {
            let input = graph.input(input_shape);
            vec![graph.mean(input * input + 0.1, output_shape)]
        })
    };
    vec![
        build_case(build_shape(2, [6, 2, 1], 5), build_shape(2, [3, 1, 1], 5)),
        build_case(build_shape(1, [10, 6, 14], 16), build_shape(1, [5, 3, 7], 16)),
        build_case(build_shape(3, [7, 11, 13], 4), Shape::matrix(1, 4)),
        build_case(build_shape(3, [131, 127, 1], 3), Shape::per_sample(3, 1)),
        build_case(build_shape(1, [103, 101, 107], 1), Shape::SCALAR),
        build_case(build_shape(1, [1_100_003, 1, 1], 1), Shape::SCALAR),
    ]
}

/// Builds an asymmetric stencil in both padding modes.
fn build_stencil_case(shape: Shape) -> GraphTestCase {
    GraphTestCase::new(format!("stencils on {shape}"), |graph| {
        let image = graph.input(shape);
        let weights = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7];
        let taps: Vec<_> =
            (0..3).flat_map(|axis| StencilTap::from_axis_weights(axis, &weights)).collect();
        vec![
            graph.apply_stencil(image, taps.clone(), PaddingMode::Zero),
            graph.apply_stencil(image, taps, PaddingMode::Nearest),
        ]
    })
}

fn build_periodic_filter_case(
    shape: Shape,
    period: [usize; 3],
    window: [usize; 3],
) -> GraphTestCase {
    GraphTestCase::new(format!("filter of {window:?} with period {period:?} on {shape}"), |graph| {
        let window = Grid::from(window);
        let weights = graph.input(build_shape(shape.batch_size, period, window.voxel_count()));
        let (image, weights) = (graph.input(shape), graph.detach(weights));
        vec![graph.apply_periodic_filter(image, weights, window)]
    })
}

/// Slices and concatenates along each axis. Channel ranges are multiples of `channel_step`.
fn build_slicing_case(shape: Shape, channel_step: usize) -> GraphTestCase {
    GraphTestCase::new(format!("slices and concatenations of {shape}"), |graph| {
        let [first, second] = [(); 2].map(|()| graph.input(shape));
        let mut outputs =
            vec![graph.concat(&[first, second, first, first, second, second], Axis::Channel)];
        for axis in [Axis::Channel, Axis::X, Axis::Y, Axis::Z, Axis::Batch] {
            let step = if axis == Axis::Channel { channel_step } else { 1 };
            let tail = graph.slice(first, axis, step..shape.extents()[axis as usize]);
            let head = graph.slice(second, axis, 0..step);
            let joined = graph.concat(&[tail, second, head], axis);
            outputs.push(graph.map(joined * 2.0 + 1.0));
        }
        outputs
    })
}

fn build_pixel_shuffle_case(shape: Shape, dimension_count: usize) -> GraphTestCase {
    GraphTestCase::new(format!("pixel shuffle of {shape} in {dimension_count}D"), |graph| {
        let image = graph.input(shape);
        let unshuffled = graph.pixel_unshuffle(image, dimension_count);
        let weighted = graph.map(unshuffled * (Expr::coordinate(Axis::Channel) + 1.0));
        vec![unshuffled, graph.pixel_shuffle(weighted, dimension_count)]
    })
}

fn build_linear_operator_cases() -> Vec<GraphTestCase> {
    vec![
        build_stencil_case(build_shape(1, [2, 1, 1], 1)),
        build_stencil_case(build_shape(2, [17, 5, 7], 1)),
        build_stencil_case(build_shape(1, [5, 6, 1], 4)),
        build_periodic_filter_case(build_shape(2, [11, 7, 2], 1), [2, 3, 1], [5, 3, 1]),
        build_periodic_filter_case(build_shape(3, [2, 1, 5], 1), [3, 1, 2], [7, 3, 13]),
        build_pixel_shuffle_case(build_shape(2, [6, 2, 3], 1), 2),
        build_pixel_shuffle_case(build_shape(2, [10, 6, 4], 1), 3),
        build_pixel_shuffle_case(build_shape(2, [6, 4, 3], 3), 2),
        build_pixel_shuffle_case(build_shape(1, [4, 6, 2], 4), 3),
        build_slicing_case(build_shape(3, [7, 4, 3], 5), 1),
        build_slicing_case(build_shape(2, [5, 3, 2], 16), 4),
    ]
}

/// Builds a layer table that uses every region, field and blend code, and ends in an unused row.
fn build_layer_table() -> Vec<f32> {
    use table::*;
    // Region, field, blend mode, and whether the layer is nested.
    let layers = [
        (REGION_EVERYWHERE, FIELD_TEXTURE, BLEND_REPLACE, false),
        (REGION_ISLANDS, FIELD_CONSTANT, BLEND_REPLACE, false),
        (REGION_SHEETS, FIELD_WAVE, BLEND_ADD, false),
        (REGION_ELLIPSOID, FIELD_GAUSSIAN, BLEND_REPLACE, false),
        (REGION_WALLS, FIELD_CONSTANT, BLEND_MULTIPLY, true),
        (REGION_BOX, FIELD_STEP, BLEND_REPLACE, false),
        (REGION_TUBES, FIELD_CONSTANT, BLEND_ADD, false),
        (REGION_SPOTS, FIELD_CONSTANT, BLEND_REPLACE, false),
    ];
    let mut rows = vec![[0.0; COLUMNS]; layers.len() + 1];
    for (index, (region, field, blend, is_nested)) in layers.into_iter().enumerate() {
        let mut set_columns = |first_column: usize, values: &[f32]| {
            rows[index][first_column..][..values.len()].copy_from_slice(values);
        };
        set_columns(REGION, &[region as f32]);
        set_columns(FIELD, &[field as f32]);
        set_columns(BLEND, &[blend as f32]);
        set_columns(NESTED, &[is_nested.into()]);
        set_columns(LABEL, &[index as f32]);
        set_columns(SEED, &[100.0 * index as f32]);
        set_columns(CENTRE, &[0.3 + 7.0 * index as f32, 11.2, 2.1]);
        set_columns(AXES, &[0.8, 0.6, 0.0, -0.6, 0.8, 0.0, 0.0, 0.0, 1.0]);
        set_columns(RADII, &[9.0, 7.0, 5.0]);
        set_columns(SOFTNESS, &[1.5]);
        set_columns(ROUGHNESS, &[0.2]);
        set_columns(LEVEL, &[0.3]);
        set_columns(THICKNESS, &[1.2]);
        set_columns(BASE, &[0.1 * (index + 1) as f32]);
        set_columns(AMPLITUDE, &[0.4]);
        set_columns(SCALE, &[8.0, 6.0, 4.0]);
        set_columns(VARIATION, &[0.6]);
        set_columns(OCTAVES, &[3.0]);
    }
    rows.into_flattened()
}

fn build_phantom_case() -> GraphTestCase {
    let (layer_table, grid) = (build_layer_table(), Grid::volume(45, 23, 5));
    let case = GraphTestCase::new("phantom", |graph| {
        let tables = graph.input(Shape::matrix(layer_table.len() / table::COLUMNS, table::COLUMNS));
        [PhantomQuantity::Value, PhantomQuantity::Label]
            .map(|quantity| graph.render_phantom(tables, grid, quantity))
            .into()
    });
    let fixed_inputs = vec![(case.graph.nodes[0].tensor, layer_table)];
    GraphTestCase { fixed_inputs, tolerance: 1e-4, ..case }
}

fn build_noise_case() -> GraphTestCase {
    let case = GraphTestCase::new("noise", |graph| {
        let keys = graph.input(Shape::per_sample(2, 2));
        vec![graph.sample_gaussian_noise(keys, Grid::volume(37, 11, 3))]
    });
    let fixed_inputs = vec![(case.graph.nodes[0].tensor, vec![0.0, 0.0, 16_777_215.0, 12345.0])];
    GraphTestCase { fixed_inputs, tolerance: 1e-4, ..case }
}

/// Builds updates that cannot run in place, because a later step or a kernel reads the old value.
fn build_update_case() -> GraphTestCase {
    GraphTestCase::new("updates", |graph| {
        let [a, b, c] = [(); 3].map(|()| graph.input(build_shape(1, [9, 5, 1], 1)));
        graph.update(a, b);
        graph.update(b, a + 1.0);
        let taps = (0..2).flat_map(|axis| StencilTap::from_axis_weights(axis, &[1.0, -2.0, 1.0]));
        let laplacian = graph.apply_stencil(c, taps.collect(), PaddingMode::Zero);
        graph.update(c, c + laplacian * 0.1);
        vec![a, b, c]
    })
}

/// Builds a linear graph that covers every way of reading and writing 16-bit features.
fn build_half_storage_case() -> GraphTestCase {
    let case = GraphTestCase::new("16-bit features", |graph| {
        let (conv, shape) = (Conv::new(2), build_shape(2, [18, 6, 1], 16));
        let [image, hidden_weights, output_weights] =
            [shape, conv.weight_shape(16, 16), conv.weight_shape(16, 3)]
                .map(|shape| graph.input(shape));
        let fine = graph.conv(conv, image, hidden_weights);
        let pooled = graph.avg_pool(fine, 2);
        let coarse = graph.conv(conv, pooled, hidden_weights);
        let scaled = graph.map(coarse * 0.1);
        let merged = graph.map(scaled + fine);
        let output = graph.conv(conv, merged, output_weights);
        vec![output, graph.sum(fine * fine, shape.with_channels(1))]
    });
    GraphTestCase { mixed_tolerance: Some(1e-2), ..case }
}

fn build_poisson_cases() -> Vec<GraphTestCase> {
    let build_case = |channel_count| {
        GraphTestCase::new(format!("Poisson counts in {channel_count} channels"), |graph| {
            let [amplitude, normal] =
                [(); 2].map(|()| graph.input(build_shape(1, [19, 7, 1], channel_count)));
            // Beyond about 4 standard deviations, `f32` does not resolve single counts.
            vec![graph.map((amplitude * amplitude * 41.0).poisson(normal * 0.9))]
        })
    };
    [1, 4, 8].map(build_case).into()
}

fn build_matmul_cases() -> Vec<GraphTestCase> {
    let build_case = |[row_count, inner_size, column_count]: [usize; 3]| {
        let name = format!("matmul of {row_count}x{inner_size} and {inner_size}x{column_count}");
        GraphTestCase::new(name, |graph| {
            let left = graph.input(Shape::matrix(row_count, inner_size));
            let transposed_left = graph.input(Shape::matrix(inner_size, row_count));
            let right = graph.input(Shape::matrix(inner_size, column_count));
            let transposed_product = graph.matmul_transposed(transposed_left, right);
            vec![
                graph.matmul(left, right),
                graph.map(transposed_product + 1.0),
                graph.matmul_transposed(left, left),
            ]
        })
    };
    [[1, 1, 1], [37, 5, 16], [7, 433, 23]].map(build_case).into()
}

pub fn build_all_cases() -> Vec<GraphTestCase> {
    let groups = [
        build_conv_cases(),
        build_pointwise_cases(),
        build_sum_cases(),
        build_linear_operator_cases(),
        super::operator_cases::build_operator_cases(),
        build_poisson_cases(),
        build_matmul_cases(),
        vec![
            build_phantom_case(),
            build_noise_case(),
            build_update_case(),
            build_half_storage_case(),
        ],
    ];
    groups.into_iter().flatten().collect()
}
