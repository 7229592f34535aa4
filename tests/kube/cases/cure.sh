# The chart on a node that discards its layers and pulls from a private registry.
# shellcheck shell=bash

main() { NODE_DISCARD=true on_node all; }

all() {
    import_own_image
    start_registry
    start_pod cart
    await "the pod runs" running cart
    check "the node has discarded its layers" exits 3 layer-discarded imgverify node
    install_chart --set 'fetch=true,pullSecrets={registry},events=true'
    await "the DaemonSet verifies all three images" metric 'imgverify_images{status="ok"} 3'
    least_rights
    one_command
    no_command
    mistyped_command
}

start_registry() {
    local namespace
    POD_IMAGE=127.0.0.1:5000/shop/cart:v1
    htpasswd -Bbc "$NODE_DIR/htpasswd" puller do-not-print 2>/dev/null
    cat >"$NODE_DIR/registry.yaml" <<YAML
version: 0.1
storage: {filesystem: {rootdirectory: $NODE_DIR/registry}}
http: {addr: "127.0.0.1:5000"}
auth: {htpasswd: {realm: test, path: $NODE_DIR/htpasswd}}
YAML
    docker-registry serve "$NODE_DIR/registry.yaml" >"$NODE_DIR/log/registry.log" 2>&1 &
    scripts/make-pod-image "$NODE_DIR/cart.tar"
    await "the registry has the image" skopeo copy --dest-tls-verify=false --dest-creds puller:do-not-print \
        "docker-archive:$NODE_DIR/cart.tar" "docker://$POD_IMAGE"
    kubectl create namespace imgverify >/dev/null
    for namespace in default imgverify; do
        kubectl create secret docker-registry registry -n "$namespace" --docker-server 127.0.0.1:5000 \
            --docker-username puller --docker-password do-not-print >/dev/null
    done
    kubectl patch serviceaccount default -p '{"imagePullSecrets": [{"name": "registry"}]}' >/dev/null
}

least_rights() {
    local right
    for right in 'get pods' 'get secrets' 'list events' 'delete events'; do
        # shellcheck disable=SC2086 # two words
        check "the pod may not $right" exits 1 '^no' kubectl auth can-i $right --as system:serviceaccount:imgverify:imgverify
    done
}

# crash FILE...: empties those files of the image and ends cart's container, as a power cut does.
crash() {
    local file
    for file in "$@"; do truncate -s0 "$(in_layer "$file")"; done
    ctr tasks kill --signal KILL "$(container_of cart)"
}

described() { exits 0 "$2" kubectl describe pod "$1"; }
# events POD JQ-TEST: whether that holds of imgverify's Events on the pod.
events() {
    kubectl get events --field-selector "involvedObject.name=$1,source=imgverify" -o json |
        jq -e ".items | map({reason, message}) | debug | $2"
}

one_command() {
    start_pod neighbour '[busybox, sleep, "86400"]'
    await "another pod runs on the same layers" running neighbour
    crash opt/app/serve opt/app/settings
    await "the pod's Events name the cause and the fix" \
        described cart 'Warning +FileModified .*/opt/app/serve is empty.*kubectl imgverify -n default cart --repair'
    await "the metrics blame the node" metric 'imgverify_errors{origin="node"} 2'
    kubectl rollout restart -n imgverify daemonset/imgverify >/dev/null
    check "the DaemonSet restarts" kubectl rollout status -n imgverify daemonset/imgverify --timeout 3m
    await "the table shows the node" exits 1 '^failed +lab .*file-modified' kubectl imgverify
    check "the plugin finds the cause through the DaemonSet" exits 1 '/opt/app/serve' kubectl imgverify cart
    check "and from another namespace, with the pod's own pull secret" \
        exits 1 '/opt/app/serve' kubectl imgverify cart --helper-namespace kube-system
    check "each finding still has one Event" events cart 'length == 2'

    check "a repair names the running pod that shares the layer" \
        exits 1 'By hand:.*default/neighbour' kubectl imgverify cart --repair <<<y
    check "and leaves that layer alone" test ! -s "$(in_layer opt/app/serve)"
    kubectl delete pod neighbour >/dev/null
    await "that pod ends" not pgrep -u 1000 -f 'sleep 86400'

    check "one command mends the node" exits 0 'Carried out 2 steps' kubectl imgverify cart --repair <<<y
    ! grep -q do-not-print "$LAST" || fail "no secret is printed"
    WITHIN=120 await "the metrics clear within two minutes" metric 'imgverify_errors{origin="node"} 0'
    await "the pod runs again" running cart
    check "no pod is left" no_helper_is_left
}

no_command() {
    install_chart --reuse-values --set repair=true,lookInterval=10s
    await "the node is clean" metric 'imgverify_images{status="ok"} 3'
    crash opt/app/serve
    await "the DaemonSet repairs the node" metric 'imgverify_repairs_total{result="done"} 1'
    await "the pod runs again with no command" running cart
    check "its Events say so" described cart 'Normal +ImageRepaired'
    check "so does the log" exits 0 'repaired the node in 1 step' kubectl logs -n imgverify daemonset/imgverify
    check "the metrics are clear" metric 'imgverify_errors{origin="node"} 0'

    crash opt/app/serve
    await "it stops when the same file goes bad again" metric 'imgverify_repair_stopped{reason="damaged-again"} 1'
    await "and blames the disk" exits 0 'not repaired: .*disk' kubectl logs -n imgverify daemonset/imgverify
    check "the file is left as evidence" test ! -s "$(in_layer opt/app/serve)"
    # The pod's own pull secret must do, so the DaemonSet loses its copy.
    install_chart --reuse-values --set-json 'pullSecrets=[]' --set repair=false
    check "a person can still repair it" exits 0 'Carried out 1 step' kubectl imgverify cart --repair --yes
    install_chart --reuse-values --set 'pullSecrets={registry}'
    await "the node is clean again" metric 'imgverify_images{status="ok"} 3'
}

# detector: what node-problem-detector would run, on the DaemonSet's log.
detector() {
    local words
    mkdir -p /var/lib/imgverify
    kubectl logs -n imgverify daemonset/imgverify >/var/lib/imgverify/report.json
    mapfile -t words < <(jq -r '.rules[0].args[]' "$DIST/deploy/node-problem-detector.json")
    imgverify "${words[@]}"
}

mistyped_command() {
    start_pod typo '[entyr]'
    await "a mistyped command is the workload's fault" metric 'imgverify_errors{origin="workload"} 1'
    check "and not the node's" metric 'imgverify_errors{origin="node"} 0'
    check "the detector's rule leaves the node healthy" exits 0 '^ok' detector
    await "the pod's Events name it" described typo 'Warning +EntrypointNotFound .*entyr'
}
