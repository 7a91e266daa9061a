//! The extension, the imager's command, and AMIs.

use std::fs;

use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, Host, Lab, Output, Process, lab_test, sandbox, wait_until};

use crate::assert_has;
use crate::clusters::{example, wait_for_output};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");

/// A machine with `./postern` and `./agent`.
fn desk(lab: &mut Lab) -> Host {
    let desk = lab.machine();
    desk.sh(&format!(
        "ln -s '{}' postern; cp '{}' agent",
        sandbox::postern().display(),
        sandbox::agent().display()
    ))
    .ok();
    desk
}

/// The real one, at localhost:5000.
fn registry(desk: &Host, more: &str) -> Process {
    let config = format!(
        "version: 0.1\nstorage: {{inmemory: {{}}}}\nhttp: {{addr: '127.0.0.1:5000'}}\n{more}"
    );
    fs::write(desk.path("registry.yaml"), config).unwrap();
    let registry = desk.start(
        "registry",
        desk.command("docker-registry")
            .args(["serve", "registry.yaml"]),
    );
    registry.wait_for_log("listening on");
    registry
}

#[test]
fn the_extension_is_reproducible_and_real_tools_read_unpack_and_receive_it() {
    lab_test(&["skopeo", "umoci", "docker-registry"], |lab| {
        let desk = desk(lab);
        let digest = desk
            .sh("./postern image extension --agent agent --output one")
            .ok();
        let again = "umask 077; cp agent copy; touch -d 2001-01-01 copy; TZ=Asia/Tokyo ./postern image extension --agent copy --output two";
        assert_eq!(desk.sh(&format!("{again}; diff -r one two")).ok(), digest);
        let inspect = |image: &str| {
            desk.sh(&format!(
                "skopeo --insecure-policy inspect --format '{{{{.Digest}}}} {{{{.Architecture}}}}' {image}"
            ))
        };
        assert_eq!(
            inspect("oci:one").ok(),
            format!("{} amd64\n", digest.trim())
        );

        let files = desk.sh("umoci unpack --rootless --image one bundle; cd bundle/rootfs; find * -type f -printf '%m %p\\n' | sort").ok();
        assert_eq!(
            files,
            "644 manifest.yaml\n644 rootfs/usr/local/etc/containers/postern.yaml\n755 rootfs/usr/local/lib/containers/postern/postern-agent\n"
        );
        desk.sh("cmp agent bundle/rootfs/rootfs/usr/local/lib/containers/postern/postern-agent")
            .ok();

        // The hash is bcrypt's of `builder`.
        fs::write(
            desk.path("users"),
            "builder:$2b$04$.3fvsQqpvWbqwzxSClcQ1ekPVd6krWZRxMSFNJ2G3xHLdPMnqcdEO\n",
        )
        .unwrap();
        let _registry = registry(&desk, "auth: {htpasswd: {realm: lab, path: users}}");
        let push = "DOCKER_CONFIG=. ./postern image extension --agent agent --push localhost:5000/postern:v1";
        assert_has(
            &desk.sh(push).stderr,
            "cannot push localhost:5000/postern:v1",
        );
        desk.sh("skopeo login --authfile config.json --tls-verify=false -u builder -p builder localhost:5000").ok();
        assert_eq!(
            desk.sh(push).ok(),
            format!("localhost:5000/postern@{digest}")
        );
        let pushed =
            inspect("--authfile config.json --tls-verify=false docker://localhost:5000/postern:v1");
        assert_has(&pushed.ok(), digest.trim());
    });
}

#[test]
fn an_agent_that_could_not_run_in_the_image_is_refused() {
    lab_test(&["skopeo"], |lab| {
        let desk = desk(lab);
        // Bytes 18 and 19 of a program name its architecture.
        desk.sh("cp agent arm; printf '\\267' | dd of=arm bs=1 seek=18 conv=notrunc; head -c 100000 agent > half; mkdir full; touch full/mine").ok();
        for (arguments, why) in [
            ("--agent postern --output out", "it is not static"),
            (
                "--agent arm --output out",
                "it is for arm64 and not for amd64",
            ),
            (
                "--agent agent --output out --arch arm64",
                "it is for amd64 and not for arm64",
            ),
            (
                "--agent half --output out",
                "it is not a whole Linux program",
            ),
            (
                "--agent resolv.conf --output out",
                "it is not a whole Linux program",
            ),
            ("--agent agent --output full", "full holds other files"),
        ] {
            let output = desk.sh(&format!("./postern image extension {arguments}"));
            assert!(
                output.code == Some(2) && output.stderr.contains(why),
                "{arguments}: {output:?}"
            );
        }
        assert!(!desk.path("out").exists());
        desk.sh("./postern image extension --agent agent --output out; ./postern image extension --agent arm --output out --arch arm64").ok();
        assert_has(
            &desk.sh("skopeo --insecure-policy inspect oci:out").ok(),
            r#""Architecture": "arm64""#,
        );
    });
}

#[test]
fn the_imager_gets_a_profile_with_our_extension_and_the_official_ones_for_that_talos() {
    lab_test(&["skopeo", "umoci", "docker-registry"], |lab| {
        let desk = desk(lab);
        let _registry = registry(&desk, "");
        let [ecr, iscsi] = [
            "ecr-credential-provider:v1.34.1@sha256:11",
            "iscsi-tools:v0.2.0@sha256:22",
        ];
        desk.sh(&format!(
            "mkdir list; printf 'ghcr.io/siderolabs/%s\\n' {ecr} {iscsi} > list/image-digests
             umoci init --layout oci; umoci new --image oci:latest; umoci insert --rootless --image oci:latest list /
             skopeo --insecure-policy copy --dest-tls-verify=false oci:oci docker://localhost:5000/siderolabs/extensions:v1.12.6"
        ))
        .ok();
        let build = |result: &str, arguments: &str| {
            let usual = "--talos 1.12.6 --agent agent --registry localhost:5000";
            desk.sh(&format!(
                "PATH={PROGRAMS}:$PATH RESULT={result} ./postern image build {usual} {arguments}"
            ))
        };
        let given = || desk.sh("cat arguments profile; rm arguments profile").ok();

        let aws = "aws --extension iscsi-tools --extension r.example/own:1 --output \"it's here\"";
        assert_eq!(
            build("aws-amd64.raw.zst", aws).ok(),
            "it's here/aws-amd64.raw.zst\n"
        );
        let (out, real) = (desk.path("it's here").display().to_string(), given());
        let words = |text: &str| {
            text.split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
                .replace('"', "")
        };
        assert_eq!(
            words(&real),
            format!(
                "run --rm --interactive --privileged --volume=/dev:/dev --volume={out}/extension-amd64:/postern-extension:ro \
                 --volume={out}:/out localhost:5000/siderolabs/imager:v1.12.6 - baseProfileName: aws arch: amd64 input: \
                 baseInstaller: imageRef: localhost:5000/siderolabs/installer-base:v1.12.6 systemExtensions: \
                 - ociPath: /postern-extension - imageRef: localhost:5000/siderolabs/{ecr} \
                 - imageRef: localhost:5000/siderolabs/{iscsi} - imageRef: r.example/own:1"
            )
        );
        fs::write(
            desk.path("dry"),
            build("", &format!("{aws} --dry-run")).ok(),
        )
        .unwrap();
        assert!(!desk.path("profile").exists());
        desk.sh(&format!("PATH={PROGRAMS}:$PATH sh dry")).ok();
        assert_eq!(
            given(),
            real,
            "what a dry run prints is what a real one does"
        );

        for (kind, file) in [
            ("nocloud --iso", "nocloud-amd64.iso"),
            ("metal", "metal-amd64.raw.zst"),
            ("installer --platform nocloud", "installer-amd64.tar"),
        ] {
            assert_eq!(build(file, kind).ok(), format!("out/{file}\n"));
            let given = given();
            assert_eq!(
                (given.contains("--privileged"), given.contains("ecr-")),
                (kind == "metal", false)
            );
        }
        assert_has(&build("", "installer").stderr, "pass --platform");
        build(
            "installer-amd64.tar",
            "installer --platform nocloud --kernel-arg 'a=b -console'",
        )
        .ok();
        assert_has(
            &words(&given()),
            "platform: nocloud customization: extraKernelArgs: - a=b - -console",
        );
        assert_has(
            &build("", "metal").stderr,
            "the imager did not write out/metal-amd64.raw.zst",
        );
        assert_has(
            &build("", "metal --extension iscsi-tool").stderr,
            "did you mean `iscsi-tools`?",
        );
    });
}

#[test]
fn an_ami_is_made_once_however_often_the_command_is_cut_short_or_run_again() {
    lab_test(&["moto_server", "aws", "zstd"], |lab| {
        let (moto, desk) = (Moto::start(), lab.machine());
        desk.sh("(head -c 512 /dev/zero; printf 'EFI PART'; seq 100000; head -c 20000000 /dev/zero) > disk; zstd -q disk -o aws-amd64.raw.zst; zstd -q resolv.conf").ok();
        let ami = |arguments: &str| {
            let mut command = desk.command(sandbox::postern());
            moto.direct(command.args(["image", "ami"]).args(arguments.split(' ')));
            command
        };
        assert_has(
            &Output::of(&mut ami("resolv.conf.zst --arch amd64")).stderr,
            "it is not a disk image",
        );

        desk.start("first", &mut ami("aws-amd64.raw.zst"))
            .wait_for_log("importing: 19% converting");
        let import = moto.front().calls_of("ImportSnapshot").remove(0);
        let (bucket, key) = (
            &import["DiskContainer.UserBucket.S3Bucket"],
            &import["DiskContainer.UserBucket.S3Key"],
        );
        moto.aws(&format!(
            "s3 cp s3://{bucket}/{key} {}",
            desk.path("uploaded").display()
        ));
        desk.sh("cmp disk uploaded").ok();
        let role = moto.aws(&format!("iam get-role --role-name {}", import["RoleName"]));
        assert_eq!(
            role["Role"]["AssumeRolePolicyDocument"]["Statement"][0]["Principal"]["Service"],
            "vmie.amazonaws.com"
        );

        let volume =
            moto.aws("ec2 create-volume --size 8 --availability-zone eu-west-1a --query VolumeId");
        let snapshot = moto.aws(&format!(
            "ec2 create-snapshot --query SnapshotId --volume-id {}",
            volume.as_str().unwrap()
        ));
        moto.front().imported_snapshot = snapshot.as_str().map(Into::into);
        let id = Output::of(&mut ami("aws-amd64.raw.zst")).ok();
        assert!(id.starts_with("ami-"));
        assert_has(
            &moto
                .aws(&format!("ec2 describe-images --image-ids {}", id.trim()))
                .to_string(),
            "postern:image",
        );
        let rules = moto.aws(
            "s3api get-bucket-lifecycle-configuration --bucket postern-111122223333-eu-west-1",
        );
        assert_eq!(
            rules["Rules"][0]["NoncurrentVersionExpiration"]["NoncurrentDays"],
            90
        );
        assert_eq!(Output::of(&mut ami("aws-amd64.raw.zst")).ok(), id);

        let (imports, registered) = {
            let front = moto.front();
            (
                front.calls_of("ImportSnapshot"),
                front.calls_of("RegisterImage"),
            )
        };
        assert_eq!((imports.len(), registered.len()), (1, 1));
        let fields = [
            "Architecture",
            "EnaSupport",
            "RootDeviceName",
            "BlockDeviceMapping.1.Ebs.SnapshotId",
        ];
        assert_eq!(
            fields.map(|name| &*registered[0][name]),
            ["x86_64", "true", "/dev/xvda", snapshot.as_str().unwrap()]
        );
        assert!(
            moto.aws(&format!("s3api list-object-versions --bucket {bucket}"))["Versions"]
                .is_null()
        );
    });
}

#[test]
fn the_proxmox_example_writes_a_volume_from_which_each_named_node_joins() {
    lab_test(&["xorriso"], |lab| {
        lab.start(&example("proxmox"));
        let programs = sandbox::postern().with_file_name("");
        let seeds = || {
            lab.hub_host
                .sh(&format!("PATH={}:$PATH {DIR}/seeds.sh", programs.display()))
                .ok()
        };
        assert_eq!((seeds().lines().count(), seeds()), (8, String::new()));
        let read = format!(
            "cd {DIR}; xorriso -osirrox on -indev seeds/control02.iso -extract / read 2>&1"
        );
        assert_has(&lab.hub_host.sh(&read).ok(), "'cidata'");
        let node = lab.boot_nocloud("vm", "read".as_ref());
        wait_for_output("10.20.8.12", || lab.cli("nodes show control02"));
        wait_until("it has its config", || node.status().config.is_some());
    });
}
