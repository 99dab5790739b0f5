//! Compares each back end with the reference, and the reference with finite differences.

pub mod cases;
mod operator_cases;
mod transfers;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::rows::sample_normal;
use crate::graph::{Axis, Conv, Expr, Graph, PaddingMode, Shape, StencilTap};
use crate::testing::{
    GraphTestCase, assert_cpu_parity, assert_gpu_parity, assert_gradients_match_finite_differences,
    build_shape,
};

#[test]
fn cpu_matches_reference_at_every_simd_level() {
    assert_cpu_parity(&cases::build_all_cases());
}

#[test]
fn gpu_matches_reference() {
    assert_gpu_parity(&cases::build_all_cases());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn cpu_conv_matches_reference_for_random_shapes(
        dimension_count in 2..=3usize,
        is_nearest: bool,
        batch_size in 1..=3usize,
        grid_sizes in (1..40usize, 1..12usize, 1..6usize),
        input_channel_count in prop::sample::select(&[1, 2, 7, 8, 16, 17, 24, 32, 64][..]),
        output_channel_count in prop::sample::select(&[1, 2, 5, 8, 16, 32, 33, 48][..]),
    ) {
        let padding_mode = if is_nearest { PaddingMode::Nearest } else { PaddingMode::Zero };
        let conv = Conv::new(dimension_count).with_padding(padding_mode);
        let input_shape = build_shape(batch_size, grid_sizes.into(), input_channel_count);
        assert_cpu_parity(&[cases::build_conv_case(conv, input_shape, output_channel_count)]);
    }

    #[test]
    fn cpu_conv_matches_reference_for_random_kernel_sizes(
        radii in [0..4usize, 0..3usize, 0..2usize],
        is_nearest: bool,
        grid_sizes in [1..40usize, 1..9usize, 1..4usize],
        channel_counts in [1..9usize, 1..9usize],
    ) {
        let padding_mode = if is_nearest { PaddingMode::Nearest } else { PaddingMode::Zero };
        let kernel_size = radii.map(|radius| 2 * radius + 1);
        let conv = Conv::from_kernel_size(kernel_size).with_padding(padding_mode);
        let input_shape = build_shape(2, grid_sizes, channel_counts[0]);
        assert_cpu_parity(&[cases::build_conv_case(conv, input_shape, channel_counts[1])]);
    }
}

#[test]
fn pointwise_stencil_and_shuffle_gradients_match_finite_differences() {
    let mut inputs = Vec::new();
    let case = GraphTestCase::new("pointwise, stencil and shuffle ops", |graph| {
        let image = graph.input(build_shape(2, [4, 6, 2], 1));
        let coarse_image = graph.input(build_shape(2, [2, 3, 1], 1));
        let channel_weights = graph.input(build_shape(1, [1, 1, 1], 8));
        inputs = vec![image, coarse_image, channel_weights];
        let pointwise = (image * 0.3).exp() / (coarse_image * coarse_image + 1.0).sqrt()
            - (image * image + 2.0).ln().gate(coarse_image + 0.01);
        let taps = StencilTap::from_axis_weights(1, &[0.5, -1.0, 2.0]);
        let filtered = graph.apply_stencil(pointwise, taps, PaddingMode::Zero);
        let unshuffled = graph.pixel_unshuffle(filtered, 3);
        let weighted = graph.map(Expr::from(unshuffled).max(-0.3) * channel_weights);
        let shuffled = graph.pixel_shuffle(weighted, 3);
        let loss = graph.sum(shuffled * image, Shape::SCALAR);
        [vec![loss], graph.gradients(loss, &inputs)].concat()
    });
    assert_gradients_match_finite_differences(&case, &inputs);
}

#[test]
fn multichannel_network_gradients_match_finite_differences() {
    let mut inputs = Vec::new();
    let case =
        GraphTestCase::new("1x1 and anisotropic kernels, slices and concatenations", |graph| {
            let [pointwise, anisotropic] = [[1, 1, 1], [5, 1, 3]].map(Conv::from_kernel_size);
            let shapes = [
                build_shape(2, [6, 4, 3], 3),
                pointwise.weight_shape(12, 8),
                anisotropic.weight_shape(5, 3),
            ];
            let [image, pointwise_weights, anisotropic_weights] =
                shapes.map(|shape| graph.input(shape));
            inputs = vec![image, pointwise_weights, anisotropic_weights];
            let unshuffled = graph.pixel_unshuffle(image, 2);
            let features = graph.conv(pointwise, unshuffled, pointwise_weights);
            let shuffled = graph.pixel_shuffle(features, 2);
            let merged = graph.concat(&[shuffled, image], Axis::Channel);
            let output = graph.conv(anisotropic, merged, anisotropic_weights);
            let cropped = graph.slice(output, Axis::X, 1..5);
            let selected = graph.slice(cropped, Axis::Channel, 1..3);
            let loss = graph.mean(selected * selected, Shape::SCALAR);
            [vec![loss], graph.gradients(loss, &inputs)].concat()
        });
    assert_gradients_match_finite_differences(&case, &inputs);
    let cases = [case];
    assert_cpu_parity(&cases);
    assert_gpu_parity(&cases);
}

/// The reference shares these kernels with the CPU, so they are also checked against known values.
#[test]
fn slice_concat_and_unshuffle_order_elements_as_documented() {
    let mut graph = Graph::default();
    let image = graph.input(build_shape(1, [2, 2, 1], 2));
    let [column, channel] = [Axis::X, Axis::Channel].map(|axis| graph.slice(image, axis, 1..2));
    let outputs = [
        graph.concat(&[column, image], Axis::X),
        graph.concat(&[image, channel], Axis::Channel),
        graph.pixel_unshuffle(image, 2),
    ]
    .map(|tensor| graph.output(tensor));
    let mut program = crate::Device::cpu().compile(&graph, crate::Precision::F32).unwrap();
    program.write(image, &[0, 1, 2, 3, 4, 5, 6, 7].map(|value: u8| f32::from(value))).unwrap();
    program.run().unwrap();
    let expected: [&[u8]; 3] = [
        &[2, 3, 0, 1, 2, 3, 6, 7, 4, 5, 6, 7],
        &[0, 1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 7],
        &[0, 1, 2, 3, 4, 5, 6, 7],
    ];
    for (output, expected) in outputs.into_iter().zip(expected) {
        assert!(
            program.read(output).unwrap().into_iter().eq(expected.iter().copied().map(f32::from))
        );
    }
}

#[test]
fn receptive_field_follows_kernel_size_through_channel_concatenation() {
    let (conv, mut graph) = (Conv::from_kernel_size([7, 1, 3]), Graph::default());
    let image = graph.input(build_shape(1, [8, 8, 8], 1));
    let weights = graph.input(conv.weight_shape(1, 2));
    let features = graph.conv(conv, image, weights);
    let output = graph.concat(&[image, features], Axis::Channel);
    assert_eq!(graph.compute_receptive_field(image, output).halo, [3, 0, 1]);
}

#[test]
fn noise_is_standard_normal_and_white() {
    const SAMPLE_COUNT: u32 = 1 << 18;
    let generate_samples = |keys| -> Vec<f64> {
        (0..SAMPLE_COUNT).map(|voxel_index| sample_normal(keys, voxel_index)).collect()
    };
    let (samples, other_key_samples) = (generate_samples([0, 0]), generate_samples([1, 0]));
    let compute_mean =
        |values: &mut dyn Iterator<Item = f64>| values.sum::<f64>() / f64::from(SAMPLE_COUNT);
    for (order, expected, tolerance) in [(1, 0.0, 0.01), (2, 1.0, 0.015), (4, 3.0, 0.1)] {
        let moment = compute_mean(&mut samples.iter().map(|sample| sample.powi(order)));
        assert!((moment - expected).abs() < tolerance);
    }
    for other_samples in [&samples[1..], &samples[64..], &samples[4096..], &other_key_samples] {
        let correlation = compute_mean(&mut samples.iter().zip(other_samples).map(|(a, b)| a * b));
        assert!(correlation.abs() < 0.01);
    }
}
