//! Tests of the cluster table of statistical maps.

use glam::DVec3;
use pgdl::analysis::{BackgroundModel, FrameDetections, InputKind, LocateOptions, locate};
use pgdl::{Device, Grid, Image};

use super::{
    CENTER, VOLUME_GRID, build_image, build_noise_free_image, evaluate_gaussian, generate_noise,
    locate_on_cpu,
};
use crate::common::command::CliWorkingDirectory;
use crate::common::files::{decode_image, encode_image};

fn locate_with(
    image: &Image,
    configure: impl FnOnce(&mut LocateOptions),
) -> pgdl::Result<FrameDetections> {
    let mut options = LocateOptions::default();
    configure(&mut options);
    Ok(locate(&Device::cpu(), image, &options)?.remove(0))
}

/// Encodes `image` as NIfTI with voxels of 3 mm, a leftward x axis, and the given intent.
fn encode_map(image: &Image, intent_code: i16, dof: f32) -> Vec<u8> {
    let mut bytes = encode_image("map.nii", image).unwrap();
    let affine_rows: [f32; 12] = [-3.0, 0.0, 0.0, 60.0, 0.0, 3.0, 0.0, -50.0, 0.0, 0.0, 3.0, -40.0];
    bytes[280..328].copy_from_slice(bytemuck::cast_slice(&affine_rows));
    bytes[56..60].copy_from_slice(&dof.to_ne_bytes());
    bytes[68..70].copy_from_slice(&intent_code.to_ne_bytes());
    bytes
}

/// Builds a thresholded map: a ridge with two peaks, a voxel that shares only an edge with it, and
/// a constant negative cube.
fn build_thresholded_map() -> Image {
    build_noise_free_image(VOLUME_GRID, |point| match point.to_array() {
        [10.0, 10.0, 10.0] => 7.5,
        [12.0, 10.0, 10.0] => 7.0,
        [16.0, 10.0, 10.0] => 6.0,
        [10.0..=18.0, 10.0, 10.0] => 5.0 - 0.01 * point.x,
        [19.0, 11.0, 10.0] => 3.5,
        [24.0..=26.0, 19.0..=21.0, 4.0..=6.0] => -4.0,
        _ => 0.0,
    })
}

#[test]
fn map_of_f_statistics_or_p_values_is_rejected() {
    for intent_code in [4, 22] {
        let bytes = encode_map(&build_thresholded_map(), intent_code, 3.0);
        let error = locate_with(&decode_image("map.nii", &bytes).unwrap(), |_| {}).unwrap_err();
        assert!(error.to_string().contains("other than z or t"), "{error}");
    }
}

#[test]
fn thresholded_map_lists_face_connected_clusters_and_distant_sub_peaks() {
    let image = decode_image("map.nii", &encode_map(&build_thresholded_map(), 0, 0.0)).unwrap();
    let summarize_rows = |frame: FrameDetections| -> Vec<_> {
        let rows = frame.detections.iter().map(|peak| (peak.cluster.unwrap(), peak));
        rows.map(|(cluster, peak)| {
            (
                cluster.id,
                cluster.peak,
                cluster.voxels,
                cluster.size.round(),
                peak.position.map(f64::round),
                peak.amplitude,
            )
        })
        .collect()
    };
    assert_eq!(
        summarize_rows(locate_on_cpu(&image)),
        [
            (1, 1, 9, 243.0, [30.0, -20.0, -10.0], 7.5),
            (1, 2, 9, 243.0, [12.0, -20.0, -10.0], 6.0),
            (2, 1, 27, 729.0, [-15.0, 10.0, -25.0], -4.0),
            (3, 1, 1, 27.0, [3.0, -17.0, -10.0], 3.5),
        ]
    );
    assert_eq!(
        locate_with(&image, |options| options.min_size = Some(10)).unwrap().detections.len(),
        1
    );
    assert_eq!(
        locate_with(&image, |options| options.threshold = Some(6.0)).unwrap().detections.len(),
        2
    );
}

#[test]
fn flat_topped_cluster_keeps_its_sign_and_only_a_gaussian_peak_is_fitted() {
    let (plateau_center, peak_center) =
        (DVec3::new(12.0, 17.0, 16.0), DVec3::new(30.4, 17.6, 15.2));
    let map = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 1, 3), |point| {
        15.0 / (1.0 + (2.0 * (point.distance(plateau_center) - 7.0)).exp())
            - 10.0 * evaluate_gaussian(point, peak_center, 2.2)
    });
    let is_in_brain = |[x, y, _]: [usize; 3]| x > 1 && y > 4;
    let samples = VOLUME_GRID
        .iter_positions()
        .zip(map.samples())
        .map(|(position, &value)| if is_in_brain(position) { value } else { 0.0 });
    let frame = locate_on_cpu(&Image::new(VOLUME_GRID, samples.collect()).unwrap());
    assert_eq!(
        (frame.background, frame.map.unwrap().clusters),
        (BackgroundModel::Zero, 2),
        "{frame:?}"
    );
    for peak in &frame.detections {
        let (cluster, index) = (
            peak.cluster.unwrap(),
            VOLUME_GRID.linear_index(peak.voxel.map(|value| value as usize)),
        );
        assert_eq!(peak.amplitude, f64::from(map.samples()[index]));
        assert_eq!(peak.fit.is_some(), cluster.id == 2 && cluster.peak == 1, "{peak:?}");
        assert!(cluster.cluster_p.unwrap() < 1e-3, "{peak:?}");
        assert!(
            peak.fit.is_none_or(|fit| peak_center.distance(fit.position.into()) < 1.0),
            "{peak:?}"
        );
    }
}

#[test]
fn one_sided_z_map_is_recognized_without_an_intent() {
    let map = build_image(VOLUME_GRID, generate_noise(VOLUME_GRID, 2, 7), |point| {
        8.0 * evaluate_gaussian(point, CENTER, 2.5)
    });
    let locate_mapped_values = |map_value: &dyn Fn(f32) -> f32| {
        let samples = map.samples().iter().map(|&value| map_value(value));
        locate_with(&Image::new(VOLUME_GRID, samples.collect()).unwrap(), |_| {})
    };
    for threshold in [0.0, 1.0] {
        let frame = locate_mapped_values(&|value| value * f32::from(value > threshold)).unwrap();
        let summary = frame.map.expect("expected a statistical map");
        assert_eq!((summary.clusters, summary.search_voxels), (1, VOLUME_GRID.voxel_count()));
        assert!(CENTER.distance(frame.detections[0].position.into()) < 2.0, "{frame:?}");
    }
    // Non-negative values of the same magnitude, which are not the tail of a normal distribution.
    let result = locate_mapped_values(&|value| (1.0 + 0.3 * value).max(0.0));
    assert!(!result.is_ok_and(|frame| frame.map.is_some()));
}

#[test]
fn corrected_p_values_control_the_family_wise_error() {
    let grid = Grid::volume(24, 24, 20);
    let (mut significant_count, mut median_count) = (0, 0);
    for seed in 0..30 {
        let map = build_image(grid, generate_noise(grid, seed, 7), |_| 0.0);
        let frame = locate_with(&map, |options| options.threshold = Some(3.1)).unwrap();
        let clusters = frame.detections.iter().map(|peak| peak.cluster.unwrap());
        significant_count += usize::from(
            clusters.clone().any(|cluster| cluster.peak_p.min(cluster.cluster_p.unwrap()) < 0.025),
        );
        median_count += usize::from(clusters.clone().any(|cluster| cluster.peak_p < 0.5));
        assert!(
            frame.map.unwrap().fwhm.unwrap().iter().all(|fwhm| (2.7..3.8).contains(fwhm)),
            "{frame}"
        );
    }
    // The theory is conservative on a lattice, so under half of the maps have a p-value below 0.5.
    assert!(
        significant_count <= 3 && (3..=18).contains(&median_count),
        "{significant_count}, {median_count}"
    );
}

#[test]
fn nifti_intent_selects_a_map_and_its_degrees_of_freedom() {
    let grid = Grid::volume(24, 24, 20);
    let image = build_image(grid, generate_noise(grid, 2, 0), |point| {
        6.0 * evaluate_gaussian(point, CENTER, 1.5)
    });
    let [unmarked, z_map, t_map] =
        [0, 5, 3].map(|code| decode_image("map.nii", &encode_map(&image, code, 20.0)).unwrap());
    assert!(locate_on_cpu(&unmarked).map.is_none());
    assert!(locate_with(&z_map, |options| options.kind = InputKind::Image).unwrap().map.is_none());
    assert!((locate_on_cpu(&t_map).threshold - 3.566).abs() < 0.005);
    let compute_peak_p = |image: &Image, dof: Option<f64>| {
        let frame =
            locate_with(image, |options| (options.threshold, options.dof) = (Some(4.0), dof))
                .unwrap();
        frame.detections[0].cluster.unwrap().peak_p
    };
    assert!(compute_peak_p(&t_map, None) > 10.0 * compute_peak_p(&z_map, None));
    assert_eq!(compute_peak_p(&t_map, None), compute_peak_p(&unmarked, Some(20.0)));
}

#[test]
fn map_options_are_validated() {
    let grid = Grid::plane(20, 20);
    let image = build_image(grid, generate_noise(grid, 3, 0), |_| 100.0);
    let error = locate_with(&image, |options| options.threshold = Some(3.0)).unwrap_err();
    assert!(error.to_string().contains("`threshold` applies only to a statistical map"), "{error}");
    assert!(
        locate_with(&build_thresholded_map(), |options| options.threshold = Some(f64::NAN))
            .is_err()
    );
    assert!(locate_with(&build_thresholded_map(), |options| options.dof = Some(0.5)).is_err());
}

#[test]
fn command_prints_cluster_columns_and_reports_each_peak_with_orientation() {
    let directory = CliWorkingDirectory::new();
    std::fs::write(directory.resolve_path("map.nii"), encode_map(&build_thresholded_map(), 5, 0.0))
        .unwrap();
    let output = directory
        .build_command("locate map.nii --threshold 3.6 --min-size 2 --report map.html")
        .output()
        .unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split('\t').collect()).collect();
    assert!(rows.len() == 4 && rows.iter().all(|row| row.len() == rows[0].len()), "{table}");
    assert_eq!(
        rows[0][19..25],
        ["cluster", "peak", "cluster_voxels", "cluster_size", "peak_p", "cluster_p"]
    );
    assert_eq!(rows[2][19..23], ["1", "2", "9", "243"]);
    let report = String::from_utf8(directory.read_file("map.html")).unwrap();
    for label in ["L", "R", "A", "P", "S", "I"] {
        assert_eq!(report.matches(&format!(">{label}</text>")).count(), 2 * 3, "{label}");
    }
}
