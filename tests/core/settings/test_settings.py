import pytest

from gpuslice.core.settings.install import Settings, SettingsError, parse_settings


def parse(text):
    return parse_settings(text.encode(), "s.yaml")


def test_the_documented_defaults_are_the_defaults():
    written = parse("""
        schedulerName: gpuslice
        dialects: [hami]
        wholeGpuPods: ignore
        schedulerAliases: []
        ignoredSchedulers: []
        neverFits: deny
        maxPodsPerGpu: 32
        headroomMiB: 0
        policy: pack
        devicePlugin: gpuslice
    """)
    assert written.model_dump() == Settings().model_dump() == parse("").model_dump()
    assert written.digest == Settings().digest != parse("headroomMiB: 1").digest


def test_a_renamed_role_replaces_its_default_and_the_others_stay():
    settings = parse("dialects: [{base: hami, memory: lab.example/vram}]")
    assert settings.resources["lab.example/vram"][1] == "memory"
    assert "nvidia.com/gpumem" not in settings.managed_resources
    assert {"nvidia.com/gpu", "nvidia.com/gpucores", "gpuslice.io/slot"} <= settings.managed_resources


def test_another_plugin_always_takes_whole_card_pods_too():
    assert parse("devicePlugin: hami").claims_whole_gpus
    assert not Settings().claims_whole_gpus


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("policy: pack\nheadroomMib: 1", "s.yaml:2: headroomMib: unknown key; did you mean headroomMiB"),
        ("dialects: [{base: hami, memroy: a.com/m}]", r"dialects\[0\].memroy: unknown key; did you mean memory"),
        ("dialects: [nvidia]", r"dialects\[0\].base: 'nvidia' is not valid.*'hami'"),
        ("dialects: []", "dialects: list at least one"),
        ("dialects: hami", "dialects: .*write a list"),
        ("dialects: [hami, hami]", r"nvidia.com/gpu is both dialects\[0\].count and dialects\[1\].count"),
        ("dialects: [{base: hami, memory: nvidia.com/gpucores}]", r"is both dialects\[0\].memory and .*cores"),
        ("dialects: [{base: aliyun, cores: a.com/c}]", "cores: the aliyun dialect has no such resource"),
        ("dialects: [{base: hami, memory: vram}]", "memory: 'vram' is not valid; write a resource name with a domain"),
        ("dialects: [{base: hami, memory: gpuslice.io/slot}]", "reserved name"),
        ("schedulerName: default-scheduler", "schedulerName: default-scheduler is already"),
        (
            "{schedulerAliases: [a], ignoredSchedulers: [a]}",
            "ignoredSchedulers: a is already given in schedulerAliases",
        ),
        ("devicePlugin: aliyun", "devicePlugin: aliyun serves only its own dialect"),
        ("maxPodsPerGpu: yes", "maxPodsPerGpu: this key does not take true or false"),
        ("plugin: {enforce: true}", "write a list"),
        ("plugin: {limitsDir: limits}", "write its full path, such as /var/lib/gpuslice"),
        ("maxPodsPerGpu: 0", "maxPodsPerGpu: '0' is not valid.*greater than or equal to 1"),
        ("- policy", "write keys and values"),
        ("policy: pack\n---\npolicy: spread", "s.yaml:3: settings are one YAML document"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(text, says):
    with pytest.raises(SettingsError, match=says):
        parse(text)


def test_a_key_left_empty_is_unset_but_must_still_be_known():
    assert parse("admission:\n  # lateRequests: false\nschedulerAliases:\n").digest == Settings().digest
    with pytest.raises(SettingsError, match="did you mean admission"):
        parse("admision:")
