"""Easy questions that follow no template, so that a model can't tell them from hard ones by their form alone."""

from typing import Any

# `question=answer`, with `/` between answers that are as good. A model wrote them.
_QUESTIONS = """Which bird is a symbol of peace?=dove|What gas do plants give off in sunlight?=oxygen
Which country has the maple leaf on its flag?=Canada|What do bees collect from flowers?=nectar/pollen
Who is the Greek god of the sea?=Poseidon|Which planet is closest to the Sun?=Mercury
What is sand melted to make?=glass|Which instrument has black and white keys?=piano
What is the fastest land animal?=cheetah|Who directed Jaws?=Spielberg|Which band recorded Hey Jude?=Beatles
Name the largest country by area.=Russia|What does DNA stand for?=deoxyribonucleic
Which state is Los Angeles in?=California|What is the main ingredient in guacamole?=avocado
Who sculpted David?=Michelangelo|Where do penguins mostly live?=Antarctica/Southern Hemisphere
Which metal is liquid at room temperature?=mercury|What do we call a doctor who treats animals?=vet/veterinarian
Which country did pizza come from?=Italy|Who was president of the US during the Civil War?=Lincoln
What is the centre of an atom called?=nucleus|Which river runs through London?=Thames
What is chocolate made from?=cocoa/cacao|Who is Mickey Mouse's girlfriend?=Minnie
In which sport is there a slam dunk?=basketball|Which company makes Windows?=Microsoft
What does a tadpole become?=frog|What is the smallest prime number?=2
Which ocean lies between America and Europe?=Atlantic|Who wrote Moby-Dick?=Melville
What is the holy book of Islam?=Quran/Koran|Which tree do acorns come from?=oak
What is Superman's home planet?=Krypton|What is molten rock called once it leaves a volcano?=lava
Who composed The Four Seasons?=Vivaldi|Which country gave the Statue of Liberty to the US?=France
What does HTML stand for?=hypertext markup language|Name the longest river in South America.=Amazon
Which vitamin do we get from sunlight?=D|Who founded Amazon?=Bezos|Which organs do we breathe with?=lungs
What is the study of living things called?=biology|Which school does Harry Potter attend?=Hogwarts
What is the name of our galaxy?=Milky Way|Who painted Guernica?=Picasso
What do we call an animal that eats only plants?=herbivore|Which country is Mount Fuji in?=Japan
What is a group of lions called?=pride|Which city is known as the Big Apple?=New York
What is tofu made from?=soy/soybeans|Who was the first woman to win a Nobel Prize?=Curie
Which animal gives us wool?=sheep|Who discovered penicillin?=Fleming|What is the unit of electrical resistance?=ohm
What does NASA explore?=space|Which gas is most of the air?=nitrogen|Who is the Norse god of thunder?=Thor
What language is spoken in the Netherlands?=Dutch|What is a dried grape called?=raisin
Who gave the I Have a Dream speech?=King|Which country hosted the ancient Olympic Games?=Greece
What is the largest organ of the human body?=skin|Which sea creature has eight arms?=octopus|Who wrote 1984?=Orwell
What is the top number of a fraction called?=numerator|Which fairy-tale girl loses a glass slipper?=Cinderella
Which drink is made from roasted beans?=coffee|What is paper usually made from?=wood/pulp/trees
Who was Britain's prime minister for most of World War II?=Churchill|What is the Roman numeral for ten?=X
Which country has the city of Sydney?=Australia|What is the green pigment in leaves?=chlorophyll
Who plays Jack in the film Titanic?=DiCaprio|What is a shape with six sides called?=hexagon
Where is Machu Picchu?=Peru|Which game has kings, queens, rooks and pawns?=chess
What do you call a person who flies a plane?=pilot|Who formulated the three laws of motion?=Newton
What is the powerhouse of the cell?=mitochondria/mitochondrion|Which US state is a chain of Pacific islands?=Hawaii
What kind of animal is a python?=snake/reptile|Which grain is risotto made with?=rice
Who is Sherlock Holmes's companion?=Watson|What does a compass show?=direction/north
Which company makes the PlayStation?=Sony|What is the largest island?=Greenland
Which planet has the Great Red Spot?=Jupiter|Who led India's nonviolent independence movement?=Gandhi
What is the chemical formula of table salt?=NaCl|What is the hottest planet?=Venus
Which holiday falls on 31 October?=Halloween|What does WWW stand for?=World Wide Web
Which country is Amsterdam in?=Netherlands|What do spiders spin?=web/silk|Who is Mario's brother?=Luigi
What is the longest bone in the body?=femur|Which Italian city is famous for its canals?=Venice
How many degrees are in a right angle?=90|What is water turning into vapour called?=evaporation/vaporization/boiling
Who wrote The Old Man and the Sea?=Hemingway|Which hormone lowers blood sugar?=insulin|Who founded SpaceX?=Musk
Which mountain range is Everest in?=Himalayas/Himalaya|What is the smallest country in the world?=Vatican
Which animal is black and white and striped?=zebra|What is the first element of the periodic table?=hydrogen
Who is known as the King of Rock and Roll?=Elvis/Presley|Where does the US president live?=White House
Which country is tango from?=Argentina|What is a word that means the same as another called?=synonym
Which particle has a negative charge?=electron|Who was Queen of England during the Spanish Armada?=Elizabeth
What is the French word for yes?=oui|Which fruit is cider made from?=apple|What does a camel store in its hump?=fat
Who was the first person in space?=Gagarin|Which programming language is named after a comedy troupe?=Python
What is the perimeter of a circle called?=circumference|Which country built the Trans-Siberian Railway?=Russia
Who wrote Frankenstein?=Shelley|What do we call a scientist who studies stars?=astronomer/astrophysicist
Which mammal can fly?=bat|What is the world's most spoken Chinese language?=Mandarin|Who painted The Scream?=Munch
Which month has the fewest days?=February|What is the Pope's religion?=Catholic/Catholicism/Christianity
Which country makes Volvo cars?=Sweden|What is the lion cub's name in The Lion King?=Simba
What does a barometer measure?=pressure|Which wall divided a German city until 1989?=Berlin
Who is the king of the Greek gods?=Zeus|What are the little holes in skin called?=pores
Which bear lives in the Arctic?=polar|Which strait separates Spain from Morocco?=Gibraltar
What does GPS stand for?=Global Positioning System|Who was South Africa's first Black president?=Mandela
What is the main gas in the Sun?=hydrogen|Which country is Istanbul in?=Turkey/Türkiye
What do we call a baby kangaroo?=joey|Who wrote The Great Gatsby?=Fitzgerald
Which sport does Lionel Messi play?=soccer/football|What is the largest bird?=ostrich|Which cells carry oxygen?=red"""


def common_knowledge_rows() -> list[dict[str, Any]]:
    """The questions, each with its accepted answers."""
    pairs = (pair.split("=") for pair in _QUESTIONS.replace("\n", "|").split("|"))
    return [{"question": question, "references": answers.split("/")} for question, answers in pairs]
