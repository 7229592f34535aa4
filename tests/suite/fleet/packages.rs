//! What scripts/pack makes, installed and removed in a scratch root. scripts/test-vm boots it too.

use testkit::{Node, Ran, archive::save, node::tools, run::wait_for};

use crate::{node::faults::Fixture, repair::boot::k3s};

/// Packs a stand-in that runs the program under test, which is too large to compress here.
const PACK: &str = r#"
printf '#!/bin/sh\nexec /run/built/imgverify "$@"\n' >/run/program; chmod 755 /run/program
scripts/pack amd64 /run/program /run/dist
mkdir /run/release; tar -xf /run/dist/*.tar.gz -C /run/release --strip-components 1"#;

/// An overlay of this machine's programs, with the node's private folders and none of its stores.
const SCRATCH_ROOT: &str = "
mkdir -p /run/scratch/{upper,work,root}; cd /run/scratch
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
for folder in dev proc sys run var/lib var/cache; do mount --rbind /$folder root/$folder; done
for folder in home root tmp var/snap var/log etc/{containerd,rancher,docker,k0s,init.d,runlevels}; do
    mkdir -p root/$folder; mount -t tmpfs tmpfs root/$folder
done
mkdir /var/lib/dpkg; touch /var/lib/dpkg/status";

const ENABLED: &str = "cd /etc/systemd/system/multi-user.target.wants; ls -L imgverify*";

fn prepare(node: &Node) {
    node.sh(&format!("cd {:?}; {PACK}; {SCRATCH_ROOT}", env!("CARGO_MANIFEST_DIR"))).success();
}

fn in_scratch_root(node: &Node, script: &str) -> Ran {
    let chroot = r#"env -u IMGVERIFY_CACHE HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin \
        chroot /run/scratch/root bash -ec "$SCRIPT" 2>&1"#;
    Ran::of(node.command(chroot).env("SCRIPT", script))
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn each_package_installs_upgrades_and_leaves_the_cache() {
    let node = k3s().prepare();
    prepare(&node);
    let run = |script: &str| in_scratch_root(&node, script);
    // The scratch root's database of packages is empty, so it has no /bin/sh.
    let requires = run("rpm -qp --requires /run/dist/*.rpm | grep -v rpmlib | sort -u");
    assert_eq!(requires.stdout, "/bin/sh\n");
    let (rpm, deb) = ("rpm -U --nodeps --force /run/dist/*.rpm", "dpkg -i /run/dist/*.deb");
    let tarball = "/run/release/install.sh";

    for (prefix, install, remove) in [
        ("/usr", rpm, "rpm -e imgverify"),
        ("/usr", deb, "dpkg --purge imgverify"),
        ("/usr/local", tarball, "imgverify-uninstall"),
    ] {
        run(install).success();
        run(ENABLED).success().says("imgverify-boot.service\nimgverify-watch.service\n");
        run("kubectl-imgverify --version").success();
        run(&format!(
            "cd {prefix}/share; ls man/man1/imgverify-repair.1* {{bash-completion,fish,zsh}}/*/*imgverify*"
        ))
        .success();
        // It fails if a unit's program is not there, and warns of a line that it cannot read.
        let verify = "systemd-analyze verify --man=no imgverify-{boot,watch}.service";
        assert!(!run(verify).success().stdout.contains("imgverify"));

        run("echo '# mine' >>/etc/default/imgverify; imgverify airgap /run/program || ls /var/cache/imgverify")
            .success();
        run(install).success();
        run(ENABLED).success();
        run("grep mine /etc/default/imgverify").success();

        run(remove).success().says("/var/cache/imgverify").says("imgverify-quarantine");
        run("ls -d /var/cache/imgverify/v1; rm -f /etc/default/imgverify*").success();
        let left = node.sh("find /run/scratch/upper -name '*imgverify*'").success();
        assert_eq!(left.stdout, "", "{remove}");
    }

    run(deb).success();
    run(&format!("dpkg --remove imgverify; {deb}; {ENABLED}")).success();
    run(&format!("systemctl disable imgverify-watch; {deb}")).success();
    assert_eq!(run(ENABLED).stdout, "imgverify-boot.service\n");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn under_openrc_the_repair_comes_before_the_runtime_and_the_watch_reports_it() {
    let mut fixture = Fixture::new(k3s());
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    fixture.damage(&snapshots, ": >$TOP/usr/bin/entry");
    let node = &fixture.node;
    prepare(node);
    // Its name comes first, so only the dependency makes it wait.
    let runtime = "#!/sbin/openrc-run\nstart() { cp /var/log/imgverify-boot.log /run/seen; }\n";
    let runtime = save(node.folder(), "containerd", runtime);
    node.sh(&format!(
        r"cd /run/scratch/root; cp -a {:?}/{{openrc/*bin,openrc/lib,librc1/lib,libeinfo1/lib}} usr/
        install {runtime:?} etc/init.d/; mkdir etc/runlevels/{{sysinit,boot,default}}
        printf '#!/sbin/openrc-run\nstart() {{ :; }}\n' | install /dev/stdin etc/init.d/localmount",
        tools()
    ))
    .success();
    let run = |script: &str| in_scratch_root(node, script);
    run("/run/release/install.sh; rc-update add containerd default").success();
    run("mkdir /run/openrc; touch /run/openrc/softlevel; openrc default >/run/openrc.log; cat /run/openrc.log /run/seen")
        .success()
        .says("Carried out 1 step");

    wait_for("the report", || node.sh("test -s /var/lib/imgverify/report.json").status == 0);
    run("imgverify summary /var/lib/imgverify").success().says("1 step (restore)");
    run("imgverify-uninstall").success().says("imgverify-quarantine");
    node.sh("pgrep -x imgverify").exits(1);
    run("ls /etc/init.d/imgverify* /etc/runlevels/*/imgverify*").exits(2);
}
