package libs

import (
	_ "embed" // for the table
	"fmt"
	"slices"
	"strconv"
	"strings"
)

//go:embed symbols.txt
var table string

// A library is one of the shared objects that stand in for rdma-core's.
type library struct {
	name    string
	symbols []symbol
}

type symbol struct{ name, version, kind string }

// stubs gives the C type and the value of each kind of entry point that only fails.
var stubs = map[string]struct{ result, value string }{
	"null":    {"void *", "0"},
	"code":    {"int ", "EOPNOTSUPP"},
	"minus":   {"long ", "-1"},
	"negated": {"long ", "-EOPNOTSUPP"},
	"void":    {"void ", ""},
}

func parseTable(text string) ([]library, error) {
	var libs []library
	for line := range strings.Lines(text) {
		f := strings.Fields(line)
		if len(f) == 0 || f[0][0] == '#' {
			continue
		}
		if len(f) == 2 && f[0] == "library" {
			libs = append(libs, library{name: f[1]})
			continue
		}
		if len(f) < 3 || len(libs) == 0 || f[1] != "c" && f[1] != "alias" && stubs[f[1]].result == "" {
			return nil, fmt.Errorf("symbols.txt: bad line %q", line)
		}
		lib := &libs[len(libs)-1]
		for _, version := range expand(f[0]) {
			for _, name := range f[2:] {
				lib.symbols = append(lib.symbols, symbol{name, version, f[1]})
			}
		}
	}
	return libs, nil
}

// expand turns V_1..3 into V_1, V_2 and V_3.
func expand(version string) (all []string) {
	first, last, _ := strings.Cut(version, "..")
	stem := first[:strings.LastIndexByte(first, '_')+1]
	from, err1 := strconv.Atoi(first[len(stem):])
	to, err2 := strconv.Atoi(last)
	if err1 != nil || err2 != nil {
		return []string{version}
	}
	for n := from; n <= to; n++ {
		all = append(all, stem+strconv.Itoa(n))
	}
	return all
}

func (l *library) soname() string { return "lib" + l.name + ".so.1" }

// versionScript hides whatever the table does not name.
func (l *library) versionScript() string {
	var versions []string
	names := map[string]string{}
	for _, s := range l.symbols {
		if !slices.Contains(versions, s.version) {
			versions = append(versions, s.version)
		}
		names[s.version] += " " + s.name + ";"
	}
	names[versions[0]] += " local: *;"
	var b strings.Builder
	for _, v := range versions {
		fmt.Fprintf(&b, "%s { global:%s };\n", v, names[v])
	}
	return b.String()
}

// generatedC defines the stubs and the aliases. It includes no RDMA header, so
// it needs no prototypes: C lets a function ignore the arguments it is passed.
func (l *library) generatedC() string {
	var b strings.Builder
	b.WriteString("#include <errno.h>\n")
	for i, s := range l.symbols {
		if stub, ok := stubs[s.kind]; ok {
			fmt.Fprintf(&b, "%s%s(void) { errno = EOPNOTSUPP; return %s; }\n", stub.result, s.name, stub.value)
		}
		if s.kind == "alias" {
			fmt.Fprintf(&b, "long %[1]s(long, long, long, long);\n"+
				"long alias%[2]d(long a, long b, long c, long d) { return %[1]s(a, b, c, d); }\n"+
				"__asm__(\".symver alias%[2]d, %[1]s@%[3]s\");\n", s.name, i, s.version)
		}
	}
	return b.String()
}

// unsupported returns the names of the stubs, sorted.
func (l *library) unsupported() (names []string) {
	for _, s := range l.symbols {
		if _, ok := stubs[s.kind]; ok {
			names = append(names, s.name)
		}
	}
	slices.Sort(names)
	return names
}
