{{- $entries := dig "kubernetes" "exempt-workloads" list .Values.runtime }}
{{- if and $entries .Values.admissionPolicy.enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $workloads := list }}
{{- $namespaces := list }}
{{- range $entries }}
  {{- $parts := split "/" . }}
  {{- $workloads = append $workloads (dict "namespace" $parts._0 "name" $parts._1 "prefix" (print $parts._1 "-" | trunc 58)) }}
  {{- $namespaces = append $namespaces $parts._0 }}
{{- end }}
# A node knows an exempt DaemonSet's pods only by their names. This keeps those names for that DaemonSet.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-runtime-exempt-workloads
  labels:
    {{- include "gpu-runtime.labels" "gpu-runtime-exempt-workloads" | nindent 4 }}
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ uniq $namespaces | toJson }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    {{- range uniq $workloads }}
    # The DaemonSet controller has this right, whatever its name is in this cluster. No other pod controller has.
    - expression: >-
        request.namespace != '{{ .namespace }}'
        || !object.metadata.name.matches('^{{ replace "." "[.]" .prefix }}[bcdfghjklmnpqrstvwxz2456789]{5}$')
        || authorizer.group('apps').resource('daemonsets').subresource('finalizers')
        .namespace('{{ .namespace }}').name('{{ .name }}').check('update').allowed()
      message: >-
        the DaemonSet {{ .namespace }}/{{ .name }} is exempt from the GPU allocation policy, and this pod has the name
        of one of its pods. Give it another name
    {{- end }}
---
{{ include "gpu-runtime.policyBinding" "gpu-runtime-exempt-workloads" }}
{{- end }}
