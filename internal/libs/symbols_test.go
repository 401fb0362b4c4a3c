package libs

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the list of unsupported entry points")

func libraries(t *testing.T) []library {
	t.Helper()
	libs, err := parseTable(table)
	if err != nil {
		t.Fatal(err)
	}
	return libs
}

func TestTable(t *testing.T) {
	libs, seen := libraries(t), map[string]bool{}
	if len(libs) != len(Sonames()) {
		t.Fatalf("the table has %d libraries", len(libs))
	}
	for i, l := range libs {
		if l.soname() != Sonames()[i] {
			t.Errorf("library %d is %s, want %s", i, l.soname(), Sonames()[i])
		}
		for _, s := range l.symbols {
			if seen[s.name] != (s.kind == "alias") {
				t.Errorf("%s@%s is there twice, or is an alias of nothing", s.name, s.version)
			}
			seen[s.name] = true
		}
	}
}

func TestGenerator(t *testing.T) {
	libs, err := parseTable("library x\nX_1 c real\nX_1 null gone\nY_9..10 alias real\n")
	if err != nil {
		t.Fatal(err)
	}
	if got, want := libs[0].versionScript(), "X_1 { global: real; gone; local: *; };\nY_9 { global: real; };\nY_10 { global: real; };\n"; got != want {
		t.Errorf("version script:\n%swant:\n%s", got, want)
	}
	for _, want := range []string{"void *gone(void) { errno = EOPNOTSUPP; return 0; }", "real@Y_10"} {
		if c := libs[0].generatedC(); !strings.Contains(c, want) {
			t.Errorf("no %q in:\n%s", want, c)
		}
	}
	for _, bad := range []string{"X_1 c early", "library x\nX_1 maybe name", "library x\nX_1 c"} {
		if _, err := parseTable(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

const unsupportedIntro = `# Entry points that only fail

Under ` + "`verbena run`" + ` these functions exist, so that programs load, and fail with ` + "`EOPNOTSUPP`" + `.
So do the headers' inline functions for XRC, work queues, flows, counters, tag matching, rate limits,
CQ moderation and null regions. [Test RDMA code in CI](ci.md) has the other limits.

<!-- Made from internal/libs/symbols.txt by: go test ./internal/libs -update -->
`

func TestDocsListTheStubs(t *testing.T) {
	const path = "../../docs/unsupported.md"
	want := unsupportedIntro
	for _, l := range libraries(t) {
		want += fmt.Sprintf("\n## lib%s\n\n```\n%s\n```\n", l.name, strings.Join(l.unsupported(), "\n"))
	}
	if *update {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s is out of date (%v); run go test ./internal/libs -update", path, err)
	}
}

func TestMissingToolsNameTheirPackages(t *testing.T) {
	for cc, want := range map[string]string{
		"no-such-compiler": "apt-get install gcc",
		"false":            "apt-get install libc6-dev libibverbs-dev librdmacm-dev", // finds no header
	} {
		t.Setenv("CC", cc)
		if err := Build(t.Context(), "../..", t.TempDir()); !errors.Is(err, ErrMissingTool) || !strings.Contains(err.Error(), want) {
			t.Errorf("with CC=%s: %v; want %q", cc, err, want)
		}
	}
}
