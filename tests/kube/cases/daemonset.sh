# deploy/daemonset.yaml: its mount of the host, the rights that the plugin needs with it, and its reports in the kubelet's logs.
# shellcheck shell=bash

# The large report is about twice this size.
main() { NODE_LOG_SIZE=200Ki on_node all; }

all() {
    import_own_image
    import_pod_image
    host_mount
    documented_rights
    large_reports
}

# apply SED-SCRIPT: applies the file with those changes, and waits for its first scan.
apply() {
    # This cluster has no CNI.
    sed -e 's/^      enableServiceLinks.*/&\n      hostNetwork: true/' -e "$1" "$DIST/deploy/daemonset.yaml" |
        kubectl apply -f - >/dev/null
    check "the DaemonSet starts" kubectl rollout status -n imgverify daemonset/imgverify --timeout 3m
    await "it has scanned" metric 'imgverify_run_success 1'
    watch_pid=$(pgrep -of '^/usr/local/bin/imgverify watch')
}

# volume NAME: a mount of the host, as the kubelet makes for another pod.
volume() { mount --mkdir -t tmpfs tmpfs "/var/lib/volumes/$1"; }
pod_holds() { grep " /host/var/lib/volumes/$1 " "/proc/$watch_pid/mountinfo"; }
pod_writes() { touch "/proc/$watch_pid/root/host/var/lib/volumes/$1/file"; }

host_mount() {
    volume control
    apply '/mountPropagation/d; /--read-only-host/d'
    check "a plain read-only mount lets the pod write to a volume" pod_writes control
    umount /var/lib/volumes/control
    check "and holds it after the host has unmounted it" pod_holds control

    volume early
    apply 's/--every=6h/--look-every=5s/'
    check "the shipped pod cannot write to a volume" exits 1 'Read-only file system' pod_writes early
    volume late
    await "nor to one that came later" exits 1 'Read-only file system' pod_writes late
    check "the host still can" touch /var/lib/volumes/{early,late}/file
    umount /var/lib/volumes/{early,late}
    check "the pod lets go of both with the host" not pod_holds '\(early\|late\)'
    check "the node is clean" exits 0 '1 node: 1 ok' collect 20
}

# Exactly those of docs/runbook.md, in a CI job.
documented_rights() {
    start_pod cart
    await "a pod runs" running cart
    kubectl create clusterrole nodes --verb list --resource nodes >/dev/null
    kubectl create clusterrolebinding nodes --clusterrole nodes --serviceaccount default:ci >/dev/null
    grant default get pods
    grant imgverify list pods
    grant imgverify get pods/log
    grant imgverify create pods/exec
    local lacks='you may not get pods in the namespace imgverify'
    await "the table names the right that it lacks" exits 2 "$lacks" as_ci kubectl imgverify
    check "so does a pod" exits 2 "$lacks" as_ci kubectl imgverify cart
    grant imgverify get pods
    kubectl delete rolebinding -n imgverify get-pods-log >/dev/null
    await "a pod needs no more than its documented rights" exits 0 'Pod default/cart' as_ci kubectl imgverify cart
    kubectl delete role -n imgverify get-pods-log create-pods-exec >/dev/null
    grant imgverify get pods/log
    await "nor does the table" exits 0 '1 node: 1 ok' as_ci kubectl imgverify
    kubectl delete pod cart >/dev/null
}

logs() { kubectl logs -n imgverify -l app=imgverify --prefix --tail "$1"; }
collect() { logs "$1" | imgverify summary -; }
logs_are_rotated() { compgen -G "$NODE_DIR/log/pods/imgverify_*/imgverify/0.log.*"; }
report_size() { { imgverify node --format json || true; } | wc -c; }

large_reports() {
    find "$(in_layer opt/app/data)" -type f -exec truncate -s0 {} +
    check "the report is larger than 20 lines of the log, with $(report_size) bytes" test "$(report_size)" -gt $((20 << 14))
    apply 's/--every=6h/--look-every=6s/'
    await "the damaged node is named" exits 1 '^failed +lab .* 100 .*file-modified' collect 20
    await "the kubelet rotates the log" logs_are_rotated
    for lines in 1 5 20 -1; do
        WITHIN=60 await "it is named with --tail $lines" exits 1 '^failed +lab .* 100 .*file-modified' collect "$lines"
        ! grep -q unreadable "$LAST" || fail "no report counts as unreadable"
    done
    check "the plugin names it" exits 1 '^failed +lab .* 100 .*file-modified' kubectl imgverify
}
