//! Tests of batches, and of the state of the outputs after a failure.

use std::fs;

use pgdl::io::read;
use serde_json::Value;

use crate::common::command::CliWorkingDirectory;

/// Runs a batch command, and returns each job's output path and whether the job was skipped.
fn run_batch(directory: &CliWorkingDirectory, arguments: &str) -> Vec<(String, bool)> {
    let output = directory.build_command(arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    let records = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let summarize_record = |record: Value| {
        (record["output"].as_str().unwrap().replace('\\', "/"), record["skipped"] == true)
    };
    records.map(|record| summarize_record(record.unwrap())).collect()
}

/// Lists the names of the entries of `subdirectory`, in sorted order.
fn list_file_names(directory: &CliWorkingDirectory, subdirectory: &str) -> Vec<String> {
    let entries = fs::read_dir(directory.resolve_path(subdirectory)).unwrap();
    let mut file_names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    file_names.sort();
    file_names
}

/// Writes an NPY time series of uniform noise whose amplitude increases with the frame index.
fn write_noise_series(directory: &CliWorkingDirectory, file_name: &str, frame_count: usize) {
    let size = 256;
    let header = format!(
        "{{'descr': '|u1', 'fortran_order': False, 'shape': ({frame_count}, {size}, {size})}}\n"
    );
    // A linear congruential generator.
    let advance_state =
        |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let samples: Vec<u8> = std::iter::successors(Some(1), advance_state)
        .enumerate()
        .take(frame_count * size * size)
        .map(|(index, state)| ((state >> 40) as usize % (20 + index / size / size)) as u8)
        .collect();
    let bytes =
        [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &samples].concat();
    fs::write(directory.resolve_path(file_name), bytes).unwrap();
}

#[test]
fn output_is_replaced_only_with_force_and_on_success() {
    let directory = CliWorkingDirectory::with_phantom();
    fs::write(directory.resolve_path("out.npy"), "original").unwrap();
    fs::write(directory.resolve_path("partial.npy"), &directory.read_file("sim/noisy.npy")[..999])
        .unwrap();
    directory.assert_command_fails("denoise sim/noisy.npy -o out.npy", 1, &["out.npy", "--force"]);
    directory.assert_command_fails(
        "denoise partial.npy -o out.npy --force",
        1,
        &["partial.npy", "truncated"],
    );
    assert_eq!(directory.read_file("out.npy"), b"original");
    directory.run_json_command("denoise sim/noisy.npy -o out.npy --force");
    assert!(directory.read_file("out.npy").starts_with(b"\x93NUMPY"));
}

#[test]
fn batch_continues_after_failed_job() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.assert_command_fails(
        "denoise missing.npy sim/noisy.npy -o out/",
        1,
        &["missing.npy", "1 of 2"],
    );
    assert!(directory.resolve_path("out/noisy.npy").exists());
    directory.assert_command_fails(
        "denoise sim/noisy.npy sim/clean.npy -o one.npy",
        1,
        &["output directory"],
    );
}

#[test]
fn rerun_does_not_skip_truncated_output() {
    let directory = CliWorkingDirectory::with_phantom();
    let arguments = "convert sim/noisy.npy --format nii.gz -o out/";
    directory.run_json_command(arguments);
    let bytes = directory.read_file("out/noisy.nii.gz");
    fs::write(directory.resolve_path("out/noisy.nii.gz"), &bytes[..bytes.len() * 3 / 4]).unwrap();
    directory.assert_command_fails(arguments, 1, &["out/noisy.nii.gz"]);
}

#[cfg(unix)]
#[test]
fn input_is_not_overwritten_through_a_symbolic_link() {
    let directory = CliWorkingDirectory::with_phantom();
    std::os::unix::fs::symlink("sim/noisy.npy", directory.resolve_path("link.npy")).unwrap();
    let original_bytes = directory.read_file("sim/noisy.npy");
    for command in ["denoise", "segment", "convert", "reconstruct inpaint"] {
        let arguments = format!("{command} link.npy -o sim/noisy.npy --force");
        assert!(
            !directory.build_command(&arguments).output().unwrap().status.success(),
            "{command}"
        );
        assert!(directory.read_file("sim/noisy.npy") == original_bytes, "{command}");
    }
}

#[test]
fn rerun_skips_only_outputs_with_same_input_and_settings() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.run_json_command("denoise sim/noisy.npy -o out/");
    let arguments = "denoise sim/noisy.npy sim/clean.npy -o out/";
    assert_eq!(
        run_batch(&directory, arguments),
        [("out/noisy.npy".into(), true), ("out/clean.npy".into(), false)]
    );
    assert!(
        run_batch(&directory, &format!("{arguments} --force"))
            .iter()
            .all(|(_, is_skipped)| !is_skipped)
    );

    let original_bytes = directory.read_file("out/noisy.npy");
    directory.assert_command_fails(
        &format!("{arguments} --sigma 0.1"),
        1,
        &["settings", "--force", "2 of 2"],
    );
    directory.run_json_command("simulate --seed 1 --scenario geometry --size 96x64 -o sim --force");
    directory.assert_command_fails(arguments, 1, &["out/noisy.npy", "input"]);
    assert!(directory.read_file("out/noisy.npy") == original_bytes);
}

#[test]
fn inputs_with_same_name_get_distinct_outputs() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.run_json_command("simulate --size 20x20 -o other");
    directory.run_json_command("convert sim/clean.npy -o sim/noisy.hdr");
    let collect_output_paths = |arguments| {
        run_batch(&directory, arguments).into_iter().map(|(path, _)| path).collect::<Vec<_>>()
    };
    assert_eq!(
        collect_output_paths("convert sim/noisy.npy other/noisy.npy -o a/"),
        ["a/sim/noisy.npy", "a/other/noisy.npy"]
    );
    assert_eq!(
        collect_output_paths(
            "convert sim/noisy.npy sim/noisy.hdr sim/noisy.img ./sim/noisy.npy --format tif -o b/"
        ),
        ["b/noisy.npy.tif", "b/noisy.hdr.tif"]
    );
    directory.assert_command_fails("convert sim/noisy.npy sim/NOISY.npy -o c/", 1, &["two inputs"]);
    directory.assert_command_fails(
        "convert sim/noisy.npy a/sim/noisy.npy -o a/ --force",
        1,
        &["output of another job"],
    );
}

#[test]
fn paths_support_uppercase_spaces_and_unicode() {
    let directory = CliWorkingDirectory::with_phantom();
    let mut input_path = "sim/noisy.npy".to_owned();
    for extension in ["NII.GZ", "Hdr", "OME.TIFF", "NPY"] {
        let output_path = format!("Crâne é 脑.{extension}");
        assert!(
            directory
                .build_command("convert")
                .args([&input_path, "-o", &output_path])
                .output()
                .unwrap()
                .status
                .success()
        );
        input_path = output_path;
    }
    let status = directory
        .build_command("denoise")
        .args([&input_path, "-o", "mes résultats/"])
        .output()
        .unwrap()
        .status;
    assert!(status.success() && list_file_names(&directory, "mes résultats") == [input_path]);
}

#[test]
fn streamed_series_matches_in_memory_result_and_records_history() {
    let directory = CliWorkingDirectory::new();
    write_noise_series(&directory, "series.npy", 40);
    let summary = directory.run_json_command("denoise series.npy --axes TYX -o streamed.tif");
    directory.run_json_command("denoise series.npy --axes TYX -o in_memory.tif --residual map.tif");
    let [streamed, in_memory] =
        ["streamed.tif", "in_memory.tif"].map(|name| read(directory.resolve_path(name)).unwrap());
    assert!(streamed.samples() == in_memory.samples());
    assert!(summary["sigma"][39].as_f64() > summary["sigma"][0].as_f64().map(|sigma| 2.0 * sigma));

    let info = directory.run_json_command("info streamed.tif");
    assert_eq!((&info["axes"], &info["dtype"]), (&"TYX".into(), &"float32".into()));
    assert_eq!(
        (&info["history"][0]["model"], &info["history"][0]["axes"]),
        (&"general".into(), &"TYX".into())
    );
}

#[test]
fn unsupported_dtype_or_format_is_rejected_without_output() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o out.nii --dtype int16",
        1,
        &["out.nii", "coarse"],
    );
    directory.assert_command_fails(
        "convert sim/noisy.npy -o out.nii --dtype int16",
        1,
        &["out.nii", "round"],
    );
    directory.assert_command_fails("convert sim/noisy.npy -o out.dcm", 1, &["not written"]);
    assert_eq!(list_file_names(&directory, ""), ["sim"]);
}

#[test]
#[cfg(target_os = "linux")]
fn sigkill_during_write_preserves_existing_output() {
    let directory = CliWorkingDirectory::new();
    write_noise_series(&directory, "series.npy", 200);
    fs::write(directory.resolve_path("out.nii.gz"), "original").unwrap();
    let mut child = directory
        .build_command(
            "denoise series.npy --axes TYX --independent-frames -o out.nii.gz --force -q",
        )
        .spawn()
        .unwrap();
    let is_partial_output = |entry: fs::DirEntry| {
        let is_output = fs::read_link(entry.path()).is_ok_and(|target| {
            target.starts_with(directory.resolve_path("")) && !target.ends_with("series.npy")
        });
        is_output
            && fs::metadata(entry.path())
                .is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0)
    };
    while !fs::read_dir(format!("/proc/{}/fd", child.id()))
        .unwrap()
        .flatten()
        .any(is_partial_output)
    {
        assert!(
            child.try_wait().unwrap().is_none(),
            "the process exited before its partial output was observed"
        );
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(directory.read_file("out.nii.gz"), b"original");
    // On a file system without `O_TMPFILE`, a hidden temporary file remains.
    let visible_names =
        list_file_names(&directory, "").into_iter().filter(|name| !name.starts_with(".pgdl-"));
    assert_eq!(visible_names.collect::<Vec<_>>(), ["out.nii.gz", "series.npy"]);
}

#[test]
#[cfg(unix)]
fn write_failure_is_reported_and_preserves_existing_output() {
    let directory = CliWorkingDirectory::new();
    write_noise_series(&directory, "series.npy", 40);
    let output_names = ["out.hdr", "out.img", "out.nii.gz", "out.tif"];
    output_names
        .iter()
        .for_each(|name| fs::write(directory.resolve_path(name), "original").unwrap());
    for name in output_names {
        let script = format!(
            "trap '' XFSZ; ulimit -f 100; exec \"$0\" convert series.npy -o {name} --force"
        );
        let mut shell = std::process::Command::new("sh");
        shell.current_dir(directory.resolve_path("")).args([
            "-c",
            &script,
            env!("CARGO_BIN_EXE_pgdl"),
        ]);
        let output = shell.output().unwrap();
        assert!(
            output.status.code() == Some(1)
                && String::from_utf8_lossy(&output.stderr).contains("enough free space")
        );
    }
    assert!(output_names.iter().all(|name| directory.read_file(name) == b"original"));
    assert_eq!(list_file_names(&directory, "").len(), 1 + output_names.len());
}

#[test]
#[cfg(target_os = "linux")]
fn unwritable_directory_is_reported_before_reading_input() {
    // Permissions do not restrict root, but no user can create a file in /proc.
    for output in ["/proc/", "/proc/out.nii"] {
        CliWorkingDirectory::new().assert_command_fails(
            &format!("denoise absent.nii -o {output}"),
            1,
            &["/proc", "cannot be written"],
        );
    }
}

#[test]
fn every_subcommand_has_help_example_and_completion() {
    let directory = CliWorkingDirectory::new();
    let capture_stdout = |arguments: &str| {
        String::from_utf8(directory.build_command(arguments).output().unwrap().stdout).unwrap()
    };
    let (help, script) = (capture_stdout("--help"), capture_stdout("completions bash"));
    let command_lines = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands: Vec<_> = command_lines
        .filter_map(|line| line[2..].split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(commands.len() > 10);
    for command in commands {
        let (help, example) =
            (capture_stdout(&format!("{command} --help")), format!("pgdl {command}"));
        assert!(
            help.split_once("\nExample").is_some_and(|(_, examples)| examples.contains(&example)),
            "{command}"
        );
        assert!(script.contains(&format!("pgdl,{command})")), "{command}");
    }
}
