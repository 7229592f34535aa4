# The kubectl plugin in a cluster that has no DaemonSet.
# shellcheck shell=bash

main() { on_node all; }

all() {
    start_cart
    choosing_a_cluster
    missing_rights
    documented_rights
    logging_in
    failures
    repair
    silent_nodes
    check "no pod is left" no_helper_is_left
}

choosing_a_cluster() {
    check "a healthy pod passes" exits 0 'Pod default/cart, on the node lab' kubectl imgverify cart
    local other=$NODE_DIR/other-kubeconfig
    cp "$KUBECONFIG" "$other"
    KUBECONFIG=$other kubectl config set-context elsewhere --cluster lab --user admin --namespace kube-public >/dev/null
    KUBECONFIG=$other check "KUBECONFIG and --context give the namespace" \
        exits 2 'pods "cart" not found' kubectl imgverify --context elsewhere cart
    check "-n overrides it" exits 0 'Pod default/cart' \
        kubectl imgverify --kubeconfig "$other" --context elsewhere -n default pod/cart
}

missing_rights() {
    local viewer=$NODE_DIR/viewer-kubeconfig
    kubectl config view --raw -o json | jq '.users[0].user.as = "viewer"' >"$viewer"
    KUBECONFIG=$viewer check "no rights get one sentence" exits 2 'you may not get pods' kubectl imgverify cart
    kubectl create rolebinding viewer --clusterrole view --user viewer >/dev/null
    KUBECONFIG=$viewer await "so do too few" \
        exits 2 'you may not create pods in the namespace kube-system' kubectl imgverify cart
    (($(wc -l <"$LAST") == 2)) || fail "it is one line"
}

# Exactly those of docs/runbook.md, in a CI job.
documented_rights() {
    grant default get pods
    grant kube-system create,get,delete pods
    await "a CI job is told the right that it lacks" \
        exits 2 'you may not create pods/exec in the namespace kube-system' as_ci kubectl imgverify cart
    grant kube-system create pods/exec
    await "it verifies a pod with the documented rights" exits 0 'Pod default/cart' as_ci kubectl imgverify cart
    check "and deletes its own" no_helper_is_left
}

# A login helper that asks once and keeps its token. With HANG, it does not answer again.
logging_in() {
    local config=$NODE_DIR/login-kubeconfig
    cat >"$NODE_DIR/login" <<'SCRIPT'
if [[ ! -e $NODE_DIR/code ]]; then
    echo 'Enter your code:' >&2
    [[ $KUBERNETES_EXEC_INFO == *'"interactive":true'* ]] && read -r code && echo "$code" >"$NODE_DIR/code" || exit
elif [[ -n ${HANG:-} ]]; then
    sleep 100
fi
jq -n --rawfile token /var/run/secrets/kubernetes.io/serviceaccount/token \
    '{apiVersion: "client.authentication.k8s.io/v1", kind: "ExecCredential", status: {$token}}'
SCRIPT
    kubectl config view --raw -o json | jq --arg helper "$NODE_DIR/login" '.users[0].user = {exec: {command: "bash",
        args: [$helper], apiVersion: "client.authentication.k8s.io/v1", interactiveMode: "IfAvailable"}}' >"$config"
    local plugin=(kubectl imgverify --kubeconfig "$config" cart)
    check "a login that fails is shown" exits 2 'Enter your code' "${plugin[@]}" </dev/null
    check "on a terminal it can be answered" exits 0 'Enter your code' script -qec "${plugin[*]}" /dev/null <<<1234
    said 'Pod default/cart'
    rm "$NODE_DIR/code"
    HANG=1 check "a later call that hangs is ended" exits 2 'no answer in 60 s' script -qec "${plugin[*]}" /dev/null <<<1234
}

# interrupt WHEN...: sends Ctrl-C to a repair of cart, once the command WHEN succeeds.
interrupt() {
    local plugin status=0
    [[ -p $NODE_DIR/answer ]] || mkfifo "$NODE_DIR/answer"
    # As on a terminal, the signal reaches the whole process group.
    set -m
    kubectl imgverify cart --repair <>"$NODE_DIR/answer" >"$NODE_DIR/interrupted" 2>&1 &
    plugin=$!
    set +m
    await "the plugin is at work" "$@"
    kill -INT -- "-$plugin"
    wait "$plugin" || status=$?
    check "Ctrl-C ends it with status 2" test "$status" == 2
    check "and leaves no pod" no_helper_is_left
}

failures() {
    check "an image that cannot be pulled is named" \
        exits 2 'cannot start a pod of 127.0.0.1:1/absent:1 on lab' kubectl imgverify cart --image 127.0.0.1:1/absent:1
    kubectl run unplaced --image "$POD_IMAGE" --overrides '{"spec": {"nodeSelector": {"absent": "true"}}}' >/dev/null
    check "a pod with no node is no image's fault" exits 2 'is on no node yet' kubectl imgverify unplaced
    check "neither leaves a pod" no_helper_is_left
}

repair() {
    truncate -s0 "$(in_layer opt/app/serve)"
    ctr tasks kill --signal KILL "$(container_of cart)"
    await "the pod crash-loops" crash_loops cart
    check "the plugin finds why" exits 1 '/opt/app/serve' kubectl imgverify cart
    interrupt not no_helper_is_left
    interrupt grep -q 'Carry it out' "$NODE_DIR/interrupted"
    check "with no answer it changes nothing" exits 1 'Nothing was changed' kubectl imgverify cart --repair </dev/null
    check "it repairs from the node's own blob" exits 0 'Carried out 1 step' kubectl imgverify cart --repair --yes
    await "the pod runs again" running cart
}

silent_nodes() {
    kubectl create -f - >/dev/null <<YAML
apiVersion: v1
kind: Node
metadata: {name: dead, labels: {kubernetes.io/os: linux}}
YAML
    check "the table names a node that is down" exits 3 '^incomplete +dead .*sent no report' kubectl imgverify
    said '^and 1 ok'
}
