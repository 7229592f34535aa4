# What the cases of scripts/test-kube share. It runs on the node, with the variables of scripts/kube-node.
# shellcheck shell=bash

# The output of the last command that was given to check, await or exits.
LAST=$NODE_DIR/last
POD_IMAGE=example.test/helm:v1
export HOME=$NODE_DIR/home
# The cases discard layers, and a cache would stand in for them.
export IMGVERIFY_CACHE=

fail() {
    echo "failed: $1"
    cut -c -2000 "$LAST" | tail -n 80
    kubectl get pods -A
    kubectl logs -n imgverify -l app=imgverify --tail 20 | cut -c -2000
    exit 1
}

# check WHAT COMMAND...
check() {
    "${@:2}" >"$LAST" 2>&1 || fail "$1"
    echo "ok: $1"
}

# await WHAT COMMAND...: retries for WITHIN seconds, three minutes by default.
await() {
    local started=$SECONDS
    until "${@:2}" >"$LAST" 2>&1; do
        ((SECONDS - started < ${WITHIN:-180})) || fail "$1"
        sleep 2
    done
    echo "ok: $1 ($((SECONDS - started)) s)"
}

not() { ! "$@"; }

# exits STATUS PATTERN COMMAND...: whether COMMAND has that status, and prints a line that matches.
exits() {
    local status=0 output
    output=$("${@:3}" 2>&1) || status=$?
    printf '%s\nexit %s\n' "$output" "$status"
    ((status == $1)) && grep -qE -- "$2" <<<"$output"
}

# said PATTERN: the last command printed this too.
said() { grep -qE -- "$1" "$LAST" || fail "it says $1"; }

# reports JQ-TEST: whether that holds of the error findings of a scan.
reports() {
    local report
    report=$(imgverify node --format json) || true
    echo "$report"
    jq -e "[.findings[] | select(.severity == \"error\")] | $1" <<<"$report"
}

# metric LINE: whether the DaemonSet serves that line.
metric() {
    local metrics
    metrics=$(curl -sf 127.0.0.1:9847/metrics)
    grep -v '^#' <<<"$metrics"
    grep -qxF "$1" <<<"$metrics"
}

# running POD: whether its container runs, and has for three seconds. One that crash-loops does not last so long.
running() {
    local id
    id=$(container_of "$1") && sleep 3 && ctr tasks ls | grep "^$id .*RUNNING"
}

container_of() {
    kubectl get pod "$1" -o jsonpath='{.status.containerStatuses[0].containerID}' | grep -oP 'containerd://\K.+'
}

crash_loops() { kubectl get pod "$1" -o json | jq -e '.status.containerStatuses[0].restartCount >= 2'; }

no_helper_is_left() { [[ -z $(kubectl get pods -A -l app=imgverify-helper -o name) ]]; }

# in_layer PATH: where the lowest snapshot that has that path of an image keeps it.
in_layer() { find "$NODE_DIR/containerd" -path "*/snapshots/*/$1" -printf '%p\n' | sort -V | sed -n 1p; }

import_pod_image() {
    scripts/make-pod-image "$NODE_DIR/helm.tar"
    ctr images import --local "$NODE_DIR/helm.tar" >/dev/null
}

import_own_image() { ctr images import --local "$DIST/image.tar" >/dev/null; }

# start_pod NAME [COMMAND]: a pod of POD_IMAGE, in the priority class POD_CLASS. COMMAND is a YAML list.
start_pod() {
    kubectl apply -f - >/dev/null <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  hostNetwork: true
  priorityClassName: ${POD_CLASS:-null}
  tolerations: [{operator: Exists}]
  terminationGracePeriodSeconds: 0
  containers:
    - name: helm
      image: $POD_IMAGE
      command: ${2:-null}
      env: [{name: TOKEN, value: do-not-print}]
      securityContext: {runAsGroup: 1000, capabilities: {drop: [ALL]}}
YAML
}

# grant NAMESPACE VERBS RESOURCE: gives the service account default/ci that right.
grant() {
    local name=${2//,/-}-${3//\//-}
    kubectl create role "$name" -n "$1" --verb "$2" --resource "$3" >/dev/null
    kubectl create rolebinding "$name" -n "$1" --role "$name" --serviceaccount default:ci >/dev/null
}

# as_ci COMMAND...: runs it as in a pod of that account: with its token, and no kubeconfig.
as_ci() {
    local account=/var/run/secrets/kubernetes.io/serviceaccount
    if [[ ! -d $account ]]; then
        kubectl create serviceaccount ci >/dev/null
        install -D "$NODE_DIR/pki/lab.crt" "$account/ca.crt"
        kubectl create token ci | tr -d '\n' >"$account/token"
        printf default >"$account/namespace"
    fi
    env -u KUBECONFIG KUBERNETES_SERVICE_HOST=198.51.100.1 KUBERNETES_SERVICE_PORT=443 "$@"
}

# install_chart HELM-ARGUMENT...: installs or upgrades it. This cluster has no CNI.
install_chart() {
    check "helm installs the chart with ${*:-its defaults}" helm upgrade --install imgverify "$DIST/deploy/chart" \
        --namespace imgverify --create-namespace --set hostNetwork=true "$@"
    check "its pod starts" kubectl rollout status -n imgverify daemonset/imgverify --timeout 3m
}

# start_cart: imports both images, and waits until the pod cart runs.
start_cart() {
    import_own_image
    import_pod_image
    start_pod cart
    await "the pod runs" running cart
}
