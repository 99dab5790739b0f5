//! Tests of invalid files and of output paths in any format.

use std::assert_matches;
use std::fs;
use std::io;
use std::io::Write;

use pgdl::ErrorKind;
use pgdl::io::{Output, Overwrite, read, validate_image_writable};
use pgdl_image::error::{Error, FileError};

use super::builders::{
    build_nifti, build_nifti_ramp, build_npy, build_npy_ramp, compress_gzip, patch_bytes,
    to_le_bytes,
};
use crate::common::files::*;

#[test]
fn validation_rejects_unsupported_output_shape_or_format() {
    let cases: [(&[usize], _, _); 4] = [
        (&[2, 2, 2], "a.png", "one plane"),
        (&[2, 2, 1, 3], "a.png", "one plane"),
        (&[1; 8], "a.nii", "7 axes"),
        (&[2, 2], "a.jpg", ".nii.gz"),
    ];
    for (shape, name, expected_text) in cases {
        let image = decode_image("a.npy", &build_npy_ramp(shape)).unwrap();
        assert_file_error(validate_image_writable(&image, name.as_ref()), name, expected_text);
    }
}

#[test]
fn read_rejects_invalid_files_with_their_cause() {
    let compressed = compress_gzip(&build_nifti_ramp(&[4]));
    let bad_checksum = patch_bytes(compressed.clone(), compressed.len() - 8, &[1, 2, 3, 4]);
    let build_array = |descriptor, shape| build_npy(descriptor, "False", shape, &[0; 8]);
    let cases = [
        ("a.nii", Vec::new(), "empty"),
        ("a.nii", compressed, "gzip data"),
        ("a.nii", build_nifti(&[4, 0], 2, &[]), "axis size 0"),
        ("a.nii", build_nifti(&[4, -4], 2, &[]), "axis size -4"),
        ("a.nii", build_nifti(&[32_000; 3], 2, &[]), "limit"),
        ("a.nii", build_nifti(&[1], 64, &to_le_bytes!([1e300f64])), "float32"),
        ("a.nii", build_nifti(&[2], 64, &to_le_bytes!([1e9f64, 1e9 + 10.0])), "cannot resolve"),
        ("a.nii", build_nifti(&[2], 64, &to_le_bytes!([1e-48f64, 2e-48])), "cannot resolve"),
        ("a.nii", build_nifti(&[1], 32, &[0; 8]), "complex"),
        ("a.nii", patch_bytes(build_nifti_ramp(&[4]), 344, b"ni1"), "single-file"),
        ("a.nii.gz", compress_gzip(&build_nifti(&[1600; 3], 2, &[])), "truncated"),
        ("a.nii.gz", bad_checksum, "checksum"),
        ("a.nii.gz", build_nifti_ramp(&[4]), "extension"),
        ("a.npy", build_nifti_ramp(&[4]), "extension"),
        ("a.png", build_nifti_ramp(&[4]), "extension"),
        ("a.npy", build_array("'<c8'", "(1,)"), "complex"),
        ("a.npy", build_array("'|O'", "(1,)"), "object"),
        ("a.npy", build_array("[('a', '<f4')]", "(1,)"), "structured"),
        ("a.npy", build_array("'<f4'", "()"), "not an image"),
        ("a.npy", build_array("'<f4'", "(0, 3)"), "not an image"),
        ("a.npy", build_array("'<f4'", "(1099511627776, 1099511627776)"), "limit"),
    ];
    for (name, file, expected_text) in cases {
        assert_file_error(decode_image(name, &file), name, expected_text);
    }
    let result = read(TestDirectory::new().resolve_path("absent.nii"));
    assert_matches!(&result, Err(error) if error.kind() == ErrorKind::NotFound);
    assert_file_error(result, "absent.nii", "cannot be read");
}

#[test]
fn output_rejects_invalid_path_on_creation() {
    let directory = TestDirectory::new();
    let cases = [
        (
            directory.write_file("a", b"x"),
            Overwrite::Refuse,
            ErrorKind::AlreadyExists,
            "already exists",
        ),
        (directory.resolve_path("no/b"), Overwrite::Refuse, ErrorKind::NotFound, "does not exist"),
        (directory.0.path().to_owned(), Overwrite::Replace, ErrorKind::Io, "is a directory"),
    ];
    for (path, overwrite, expected_kind, expected_text) in cases {
        let result = Output::new(&path, overwrite);
        assert_matches!(&result, Err(error) if error.kind() == expected_kind);
        assert_file_error(result, path.to_str().unwrap(), expected_text);
    }
    let _output = Output::new(directory.resolve_path("b"), Overwrite::Refuse).unwrap();
    assert_eq!(directory.count_files(), 1);
}

#[test]
fn failed_write_preserves_existing_file() {
    let directory = TestDirectory::new();
    let exclusive_output =
        Output::new(directory.resolve_path("result"), Overwrite::Refuse).unwrap();
    let overwriting_output =
        Output::new(directory.write_file("result", b"existing"), Overwrite::Replace).unwrap();
    let result = exclusive_output.write_with(|file| file.write_all(b"new"));
    assert_matches!(result, Err(Error::File { cause: FileError::AlreadyExists, .. }));
    assert_file_error(result, "result", "already exists");
    let write_and_fail =
        |file: &mut dyn Write| file.write_all(b"new").and(Err(io::Error::other("full")));
    let result = overwriting_output.write_with(write_and_fail);
    assert_matches!(&result, Err(error) if error.kind() == ErrorKind::Io);
    assert_file_error(result, "result", "full");
    assert_eq!(fs::read(directory.resolve_path("result")).unwrap(), b"existing");
    assert_eq!(directory.count_files(), 1);
}

#[test]
#[cfg(unix)]
fn output_permissions_are_default_or_inherited() {
    use std::os::unix::fs::PermissionsExt;
    let directory = TestDirectory::new();
    let get_mode =
        |name| fs::metadata(directory.resolve_path(name)).unwrap().permissions().mode() & 0o777;
    directory.write_file("default", b"");
    fs::set_permissions(directory.write_file("old", b""), fs::Permissions::from_mode(0o640))
        .unwrap();
    for name in ["new", "old"] {
        let output = Output::new(directory.resolve_path(name), Overwrite::Replace).unwrap();
        output.write_with(|file| file.write_all(b"result")).unwrap();
        assert_eq!(fs::read(directory.resolve_path(name)).unwrap(), b"result");
    }
    assert_eq!((get_mode("new"), get_mode("old")), (get_mode("default"), 0o640));
}

#[test]
fn scene_load_rejects_oversized_file() {
    let directory = TestDirectory::new();
    let result =
        pgdl::phantom::Scene::load(directory.write_file("a.toml", &vec![b' '; (16 << 20) + 1]));
    assert_file_error(result, "a.toml", "16 MiB");
}
